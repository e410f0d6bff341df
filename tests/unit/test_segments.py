"""Pointing a part of a mapping elsewhere changes where that part lies, and nothing else."""

from hypothesis import given
from hypothesis import strategies as st

from csi_driver.host.segments import Area, Segment, overlap, redirected


def places(segments):
    """For each offset, where each stripe has it."""
    return [
        ([area.plus(offset) for area in segment.areas], segment.stripe_sectors)
        for segment in segments
        for offset in range(segment.length)
    ]


@st.composite
def mappings(draw):
    ends, segments = dict.fromkeys("abc", 0), []
    for _ in range(draw(st.integers(1, 4))):
        devices = draw(st.lists(st.sampled_from("abc"), min_size=1, max_size=3, unique=True))
        length, gap = draw(st.integers(1, 5)), draw(st.integers(0, 1))
        segments.append(
            Segment(length, tuple(Area(d, ends[d] + gap) for d in devices), 8 * (len(devices) > 1))
        )
        ends |= {device: ends[device] + gap + length for device in devices}
    return segments


@given(mappings(), st.integers(0, 12), st.integers(1, 8))
def test_only_that_part_is_redirected(segments, start, length):
    old, new = Area("a", start), Area("new", 100)
    moved = {old.plus(offset): new.plus(offset) for offset in range(length)}
    after = redirected(segments, old, new, length)
    assert places(after) == [([moved.get(at, at) for at in row], stripe) for row, stripe in places(segments)]
    assert overlap(after, new, length) == overlap(segments, old, length)
    assert len(redirected(after, new, old, length)) <= len(segments)
