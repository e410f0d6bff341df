"""The arguments that users may add to mkfs. Only listed ones pass, and none names a file or a device."""

import getopt
import re
import shlex
from collections.abc import Mapping, Set

from csi_driver.errors import InvalidRequest

MAX_BYTES = 256

Options = list[tuple[str, str]]

_NUMBER = r"\d+[kKmMgG]?"
# With these mkfs makes no filesystem. mke2fs also knows each feature by a number, such as FEATURE_I3.
_FEATURES = r"(?!.*(journal_dev|feature_|list-all))[\w^,-]+"


def _settings(names: str) -> str:
    """A list such as `su=64k,sw=4`, of these names."""
    one = rf"(?:{names.replace(' ', '|')})(?:=[\w.:-]+)?"
    return f"{one}(?:,{one})*"


# For each filesystem's flags, a pattern of the value. Empty if it takes none.
_ALLOWED: Mapping[str, Mapping[str, str]] = {
    "ext4": {
        "-b": "1024|2048|4096|[124][kK]",
        **dict.fromkeys(("-C", "-G", "-i", "-I", "-N"), _NUMBER),
        "-e": "continue|remount-ro",
        "-E": _settings(
            "stride stripe[-_]width resize lazy_itable_init lazy_journal_init discard nodiscard root_owner "
            "packed_meta_blocks num_backup_sb encoding encoding_flags quotatype orphan_file_size"
        ),
        "-F": "",
        "-j": "",
        "-J": _settings("size location fast_commit_size"),
        "-L": ".{1,16}",
        "-m": r"\d+(\.\d+)?",
        "-O": f"(?i){_FEATURES}",
        "-q": "",
        "-T": r"[\w,]+",
    },
    "xfs": {
        "-b": "size=(1024|2048|4096|[124][kK])",
        "-d": _settings("agcount agsize su sw sunit swidth noalign extszinherit cowextsize concurrency"),
        "-i": _settings("size perblock maxpct align attr projid32bit sparse nrext64 exchange"),
        **dict.fromkeys(("-f", "-K", "-q"), ""),
        "-l": _settings("size su sunit version lazy-count agnum concurrency"),
        "-L": r"\S{1,12}",
        "-m": _settings("crc finobt reflink rmapbt bigtime inobtcount"),
        "-n": _settings("size version ftype parent"),
        "-s": _settings("size"),
    },
    "btrfs": {
        **dict.fromkeys(("-d", "--data", "-m", "--metadata"), "(?i)single|dup"),
        **dict.fromkeys(("-f", "--force", "-K", "--nodiscard", "-M", "--mixed", "-q", "--quiet"), ""),
        **dict.fromkeys(("-L", "--label"), ".{1,128}"),
        **dict.fromkeys(("-n", "--nodesize"), _NUMBER),
        **dict.fromkeys(("-O", "--features", "-R", "--runtime-features"), _FEATURES),
    },
}


def parse(text: str, filesystem: str) -> Options:
    """Each flag with its value. The text is split as a shell would, but nothing in it is expanded."""
    allowed = _ALLOWED[filesystem]
    if len(text.encode()) > MAX_BYTES:
        raise InvalidRequest(f"mkfsOptions: it is longer than {MAX_BYTES} bytes")
    short = "".join(flag[1] + ":" * bool(value) for flag, value in allowed.items() if len(flag) == 2)
    long = [flag[2:] + "=" * bool(value) for flag, value in allowed.items() if len(flag) > 2]
    try:
        options, rest = getopt.getopt(shlex.split(text), short, long)
    except ValueError as error:
        raise InvalidRequest(f"mkfsOptions: it cannot be split into arguments: {error}") from None
    except getopt.GetoptError as error:
        raise InvalidRequest(f"mkfsOptions: {error.msg!r}; {filesystem} takes {' '.join(allowed)}") from None
    if rest:
        raise InvalidRequest(
            f"mkfsOptions: {rest[0]!r} belongs to no flag. The device and size are the driver's"
        )
    for flag, value in options:
        if not (value.isprintable() and re.fullmatch(allowed[flag], value, re.ASCII)):
            raise InvalidRequest(f"mkfsOptions: {flag} {value!r} is not allowed for {filesystem}")
    return options


def check_for_any(text: str, likely: Set[str] = frozenset()) -> None:
    """Where the filesystem is not certain yet. A refusal speaks of the `likely` ones, or else of all."""
    errors = {}
    for filesystem in _ALLOWED:
        try:
            parse(text, filesystem)
        except InvalidRequest as error:
            errors[filesystem] = str(error).removeprefix("mkfsOptions: ")
    if len(errors) == len(_ALLOWED):
        causes = [errors[each] for each in errors if each in likely] or errors.values()
        raise InvalidRequest(f"mkfsOptions: {'. '.join(dict.fromkeys(causes))}")


def items(options: Options, flag: str) -> list[str]:
    """What a flag that takes a list was given, in order, however often it is there."""
    return [item for each, value in options if each == flag for item in value.split(",")]


def arguments(options: Options) -> list[str]:
    return [word for option in options for word in option if word]
