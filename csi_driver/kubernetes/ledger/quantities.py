"""Sizes as Kubernetes reads and writes them."""

import decimal
import re
from functools import lru_cache

MAX_BYTES = (1 << 63) - 1

_QUANTITY = re.compile(r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(?:([KMGTPE])i|([numkMGTPE])|[eE]([+-]?[0-9]+))?")
_POWERS = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
# A quantity may have any number of digits and an exponent of 32 bits. Neither is ever written out in full.
_UPWARD = decimal.Context(60, decimal.ROUND_CEILING, decimal.MIN_EMIN, decimal.MAX_EMAX)


def bytes_of(text: str) -> int:
    """Rounded up to a whole byte, and at most what CSI can express."""
    if not (match := _QUANTITY.fullmatch(text)):
        raise ValueError(f"{text[:40]!r} is not a quantity")
    number, binary, suffix, exponent = match.groups()
    # Kubernetes keeps the lowest 32 bits of an exponent.
    power = (int(exponent) + (1 << 31)) % (1 << 32) - (1 << 31) if exponent else _POWERS.get(suffix, 0)
    factor = 1024 ** ("KMGTPE".index(binary) + 1) if binary else 1
    value = _UPWARD.multiply(decimal.Decimal(f"{number}e{power}"), factor)
    return MAX_BYTES if value > MAX_BYTES else int(_UPWARD.to_integral_value(max(value, decimal.Decimal(0))))


@lru_cache(maxsize=1 << 12)
def quantity(size_bytes: int) -> str:
    """Exact, since a rounded figure could show a shortage as a fit."""
    for unit, shift in (("Ti", 40), ("Gi", 30), ("Mi", 20), ("Ki", 10)):
        if size_bytes and size_bytes % (1 << shift) == 0:
            return f"{size_bytes >> shift}{unit}"
    return str(size_bytes)
