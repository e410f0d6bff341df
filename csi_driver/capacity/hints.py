"""Hints: wishes for where a volume is to lie, as the `hints` parameter spells them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from csi_driver.errors import InvalidRequest

MAX_BYTES = 512
MAX_WORDS = 16

_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
LOCATION = re.compile(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_VALUES = {
    "group": re.compile(_NAME),
    "near": re.compile(f"@?{_NAME}"),
    "apart": re.compile(f"@?{_NAME}"),
    "diskTag": re.compile(r"[A-Za-z0-9._+/=!:&#-]{1,128}"),
    "location": LOCATION,
}


class Hint(NamedTuple):
    key: str
    value: str
    required: bool = False

    def __str__(self) -> str:
        return f"{'+' * self.required}{self.key}={self.value}"


@dataclass(frozen=True)
class Hints:
    """Those that are understood, in the order given."""

    words: tuple[Hint, ...] = ()

    @classmethod
    @lru_cache(maxsize=1024)
    def parse(cls, text: str) -> "Hints":
        words = text.split()
        if len(text.encode()) > MAX_BYTES or len(words) > MAX_WORDS:
            raise InvalidRequest(f"hints has more than {MAX_BYTES} bytes or {MAX_WORDS} words")
        understood = []
        for word in words:
            key, _, value = word.removeprefix("+").partition("=")
            hint = Hint(key, value, word.startswith("+"))
            if key in _VALUES and _VALUES[key].fullmatch(value):
                understood.append(hint)
            elif hint.required:
                raise InvalidRequest(
                    f"the required hint {word!r} is not understood; valid: group=NAME, near=ID, near=@NAME, "
                    "apart=ID, apart=@NAME, diskTag=TAG, location=DOTTED.NAME"
                )
        return cls(tuple(dict.fromkeys(understood)))

    def __iter__(self) -> Iterator[Hint]:
        return iter(self.words)

    def __bool__(self) -> bool:
        return bool(self.words)

    def __str__(self) -> str:
        return " ".join(map(str, self.words))

    @property
    def required(self) -> "Hints":
        """Those that can keep a volume off a node. Joining a group never does."""
        return Hints(tuple(hint for hint in self.words if hint.required and hint.key != "group"))

    def values(self, key: str) -> list[str]:
        return [hint.value for hint in self.words if hint.key == key]

    @cached_property
    def names(self) -> frozenset[str]:
        """What other hints can call a volume that has these, beside its ID."""
        return frozenset(f"@{group}" for group in self.values("group"))


NO_HINTS = Hints()


def is_within(location: str, wanted: str) -> bool:
    """Whether a node's location is `wanted` or below it, as a host name is below its domain."""
    return f".{location.lower()}".endswith(f".{wanted.lower()}")
