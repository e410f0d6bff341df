"""Sizes, percentages and durations, as people write them."""

import re
from fractions import Fraction
from math import ceil
from typing import cast

_NUMBER = r"\+?([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})"
# A Kubernetes quantity, or a size as the tables print it. The chart's schema has the same pattern.
QUANTITY = re.compile(_NUMBER + r"(?:[ \xa0]*(?:([KMGTPEkmgtpe][Ii])[Bb]?|([kMGTPE])|B)|[eE]([0-9]{1,2}))?")
# To LVM and to many people these are powers of 1024, and to others powers of 1000.
_AMBIGUOUS_QUANTITY = re.compile(_NUMBER + r"\s*([KMGTPE])B?", re.IGNORECASE)
_PREFIXES = "KMGTPE"
PERCENTAGE = re.compile(r"([0-9]{1,3}(?:\.[0-9]{1,6})?)[ \xa0]?%")
DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,3})?) ?([smhd])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Amount:
    """A size, or a percentage of some whole."""


class Bytes(int, Amount):
    """A size, written as a Kubernetes quantity or as plain bytes."""


class Seconds(int):
    """A duration of at least a second."""


class Percent(Amount):
    """Kept exact, so that 29% of 100 extents is 29."""

    def __init__(self, percent: Fraction | int) -> None:
        self.percent = Fraction(percent)
        # Settings are hashed in every GetCapacity, and a fraction is slow at that.
        self._hash = hash(self.percent)

    def of(self, whole: int) -> int:
        """Rounded down."""
        return whole * self.percent.numerator // (100 * self.percent.denominator)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Percent) and self.percent == other.percent

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"{float(self.percent):.9g}%"


def bytes_of(amount: Amount, whole: int) -> int:
    return amount.of(whole) if isinstance(amount, Percent) else cast(int, amount)


def parse_percent(value: object) -> Percent:
    match = PERCENTAGE.fullmatch(value.strip(" ")) if isinstance(value, str) else None
    if not match:
        raise ValueError(f"{str(value)[:80]!r} is not a percentage with its sign, such as 50% or 12.5%")
    if Fraction(match[1]) > 100:
        raise ValueError(f"{value!r} is above 100%")
    return Percent(Fraction(match[1]))


def parse_amount(value: object) -> Amount:
    return parse_percent(value) if isinstance(value, str) and "%" in value else parse_size(value)


def parse_duration(value: object) -> Seconds:
    match = DURATION.fullmatch(value.strip(" ")) if isinstance(value, str) else None
    if not match:
        raise ValueError(
            f"{str(value)[:80]!r} is not a duration: write one number and s, m, h or d, such as 90m or 7d"
        )
    seconds = int(Fraction(match[1]) * _SECONDS[match[2]])
    if seconds < 1:
        raise ValueError(f"{value!r} is less than a second; leave the key out for never")
    return Seconds(seconds)


def parse_size(value: object) -> Bytes:
    text = str(value).strip(" ") if isinstance(value, str | int | float) else ""
    match = QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(
            _ambiguity(text) or f"{str(value)[:80]!r} is not a size such as 10Gi, 500M or 1048576"
        )
    number, binary, decimal, exponent = match.groups()
    size = _scaled(number, 1024, binary[0]) if binary else _scaled(number, 1000, decimal, int(exponent or 0))
    if size >= 1 << 63:
        raise ValueError(f"{value!r} is above the largest size, 8Ei less one byte")
    return Bytes(size)


def _scaled(number: str, base: int, prefix: str | None, exponent: int = 0) -> int:
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    size: int = ceil(Fraction(number) * base**power * 10**exponent)
    return size


def _ambiguity(text: str) -> str | None:
    match = _AMBIGUOUS_QUANTITY.fullmatch(text)
    if not match:
        return None
    number, prefix = match[1], match[2].upper()
    return (
        f"{text!r} could mean {number}{prefix}i ({_scaled(number, 1024, prefix)} bytes) or "
        f"{number}{prefix.replace('K', 'k')} ({_scaled(number, 1000, prefix)} bytes): write one of those"
    )
