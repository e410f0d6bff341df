"""A condition: the one value behind what the calls, the metrics and `check` say of a volume or a pool."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

Level = Literal["ok", "warning", "error"]
_WORST_FIRST: tuple[Level, ...] = ("error", "warning", "ok")


@dataclass(frozen=True)
class Condition:
    # A warning while all data can be read and written, and else an error.
    level: Level
    message: str
    advice: str | None = None
    # The kind of trouble, as one CamelCase word for CSI's health calls. docs/interface.md lists them.
    reason: str = ""
    # Each of the troubles that `combined` has joined.
    parts: tuple["Condition", ...] = field(default=(), compare=False)

    @property
    def abnormal(self) -> bool:
        return self.level != "ok"

    def __str__(self) -> str:
        return f"{self.message}. {self.advice}" if self.advice else self.message


HEALTHY = Condition("ok", "healthy")


def combined(found: Iterable[Condition]) -> Condition:
    """All that is abnormal, with the advice for the worst. Give causes before their effects."""
    ranked = sorted(found, key=lambda each: _WORST_FIRST.index(each.level))
    if not ranked or not ranked[0].abnormal:
        return ranked[0] if ranked else HEALTHY
    parts = tuple(each for each in ranked if each.abnormal)
    messages = dict.fromkeys(each.message for each in parts)
    return replace(parts[0], message="; ".join(messages), parts=parts)
