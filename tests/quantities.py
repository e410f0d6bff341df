"""Quantities as people and programs write them, and as nobody should."""

from hypothesis import strategies as st

_DIGITS = st.text("0123456789", min_size=1, max_size=25)
_NUMBERS = st.one_of(
    _DIGITS, st.builds("{}.{}".format, _DIGITS | st.just(""), _DIGITS), _DIGITS.map("{}.".format)
)
SUFFIXES = {"": 1, "n": "1e-9", "u": "1e-6", "m": "1e-3"}
SUFFIXES |= {letter: 1000**power for power, letter in enumerate("kMGTPE", 1)}
SUFFIXES |= {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)}
_EXPONENTS = st.builds(
    "{}{}{}".format, st.sampled_from("eE"), st.sampled_from(["", "+", "-"]), st.integers(0, 400)
)
# A number, and its suffix or exponent.
PARTS = st.tuples(
    st.builds("{}{}".format, st.sampled_from(["", "+"]), _NUMBERS),
    st.sampled_from(list(SUFFIXES)) | _EXPONENTS,
)
