"""Suggesting what a mistyped name was meant to be."""

import difflib
import unicodedata
from collections.abc import Iterable


def nearest(given: str, choices: Iterable[str], likeness: float = 0) -> str | None:
    """The most similar choice, whatever its case. None if none reaches `likeness`, from 0 to 1."""
    folded = {choice.casefold(): choice for choice in choices}
    plain = unicodedata.normalize("NFKC", given[:256]).casefold()
    matches = difflib.get_close_matches(plain, folded, n=1, cutoff=likeness)
    return folded[matches[0]] if matches else None


def suggestion(given: str, choices: Iterable[str]) -> str:
    """The end of an error message, or nothing if no choice is alike."""
    match = nearest(given, choices, likeness=0.6)
    return f"; the nearest is {match!r}" if match else ""
