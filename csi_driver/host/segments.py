"""Linear and striped mappings, and pointing a part of one elsewhere. These functions are pure.

They serve device-mapper's tables, which count sectors, and LVM's metadata, which counts extents.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Area(NamedTuple):
    device: str
    start: int

    def plus(self, offset: int) -> "Area":
        return Area(self.device, self.start + offset)


class Segment(NamedTuple):
    # Of each area.
    length: int
    # One for each stripe.
    areas: tuple[Area, ...]
    # Zero if there is only one area.
    stripe_sectors: int = 0

    def between(self, first: int, end: int) -> "Segment":
        return self._replace(length=end - first, areas=tuple(area.plus(first) for area in self.areas))


def overlap(segments: Iterable[Segment], area: Area, length: int) -> int:
    """How much of that part of a device the segments use."""
    return sum(len(_span(segment, each, area, length)) for segment in segments for each in segment.areas)


def redirected(segments: Iterable[Segment], old: Area, new: Area, length: int) -> list[Segment]:
    """The same mapping, with `new` wherever it had so much of `old`, in as few segments as can be."""
    result: list[Segment] = []
    for piece in (piece for segment in segments for piece in _redirected(segment, old, new, length)):
        last = result[-1] if result else None
        if last and last.between(last.length, last.length + piece.length) == piece:
            result[-1] = last._replace(length=last.length + piece.length)
        elif piece.length:
            result.append(piece)
    return result


def _redirected(segment: Segment, old: Area, new: Area, length: int) -> Iterator[Segment]:
    for number, area in enumerate(segment.areas):
        if span := _span(segment, area, old, length):
            middle = segment.between(span.start, span.stop)
            areas = list(middle.areas)
            areas[number] = new.plus(areas[number].start - old.start)
            yield from _redirected(segment.between(0, span.start), old, new, length)
            yield from _redirected(middle._replace(areas=tuple(areas)), old, new, length)
            yield from _redirected(segment.between(span.stop, segment.length), old, new, length)
            return
    yield segment


def _span(segment: Segment, area: Area, other: Area, length: int) -> range:
    """The offsets within the segment at which this area of it lies in so much of the other."""
    if area.device != other.device:
        return range(0)
    return range(max(0, other.start - area.start), min(segment.length, other.start + length - area.start))
