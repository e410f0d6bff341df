"""The settings that `lvm` runs under: the host's, with a few of ours on top.

Some are read before the command line is, and a shell reloads everything for a `--config`. So ours go into
a directory of links to the host's files, where only lvmlocal.conf is a copy, with ours at its end.
"""

import functools
import hashlib
import os
import shutil
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from csi_driver.host import locks
from csi_driver.host.programs import run_hot

# The host's lvm.conf applies, filters and locking above all. These are the settings with which it could
# change the shape of a report, or regroup the extents that a command names.
SHAPE = (
    'report{buffered=1 compact_output=0 compact_output_cols="" list_item_separator="," '
    "mark_hidden_devices=0 prefixes=0 columns_as_rows=0} "
    'log{silent=0 verbose=0 command_names=0 prefix=" "} '
    'allocation{cling_tag_list=["@headroom.none"] maximise_cling=1}'
)
# A shell tells how a command went only in its log. Ending asynchronous I/O takes longer than most commands.
_TUNING = """
report{output_format="json"}
log{report_command_log=1 command_log_selection="all" command_log_sort="log_seq_num"
    command_log_cols="log_type,log_context,log_ret_code,log_message"}
global{use_aio=0}
"""
_PLAIN = f'{SHAPE} log{{report_command_log=0}} report{{output_format="basic"}}'
_LOCAL = "lvmlocal.conf"
_ASKED = ("global/activation", "devices/scan_lvs", "backup/backup_dir", "backup/archive_dir")

_Stamp = tuple[int, int, int] | None


@dataclass(frozen=True, eq=False)
class Settings:
    environment: dict[str, str]
    # False where LVM is set to work without device-mapper.
    activation: bool
    scans_volumes: bool
    stamps: tuple[tuple[str, _Stamp], ...]

    @property
    def stand(self) -> bool:
        return all(_stamp(path) == stamp for path, stamp in self.stamps)


_lock = threading.Lock()
_current: Settings | None = None


def current() -> Settings:
    """The same object for as long as the host's files are unchanged."""
    global _current
    with _lock:
        if _current is None or not _current.stand:
            _current = _read(Path(os.environ.get("LVM_SYSTEM_DIR", "/etc/lvm") or os.devnull).absolute())
        return _current


@functools.cache
def segment_types() -> frozenset[str]:
    """Those that LVM was built with."""
    return frozenset(run_hot("lvm", "segtypes", "--config", _PLAIN).split())


def _stamp(path: str) -> _Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116  (Every GetCapacity comes here.)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def _read(host: Path) -> Settings:
    stamps = [(str(host), _stamp(str(host)))]
    entries = sorted([*host.glob("*.conf"), *host.glob("devices"), *host.glob("profile")])
    watched = [*(entry for entry in entries if entry.name != "profile"), *host.glob("devices/*")]
    stamps += [(str(path), _stamp(str(path))) for path in watched]
    answer = run_hot("lvm", "lvmconfig", "--typeconfig=full", *_ASKED, "--config", _PLAIN)
    values = dict(line.strip().partition("=")[::2] for line in answer.splitlines())
    # These two are the host's even where they do not exist yet, and so cannot be linked to.
    places = f"backup{{backup_dir={values['backup_dir']} archive_dir={values['archive_dir']}}}"
    theirs = (host / _LOCAL).read_bytes() if host / _LOCAL in entries else b""
    text = theirs + f"\n{SHAPE}{_TUNING}{places}\n".encode()
    directory = _directory_of([entry for entry in entries if entry.name != _LOCAL], text)
    return Settings(
        {"LVM_SYSTEM_DIR": str(directory)},
        values["activation"] != "0",
        values["scan_lvs"] != "0",
        tuple(stamps),
    )


def _directory_of(links: list[Path], local: bytes) -> Path:
    """Named after its contents and never changed, so that processes can share it. dmeventd may inherit it."""
    digest = hashlib.sha256(b"\0".join([*map(bytes, links), local])).hexdigest()[:16]
    directory = locks.DIRECTORY / f"lvm.{digest}"
    if not directory.exists():
        locks.DIRECTORY.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=locks.DIRECTORY))
        (draft / _LOCAL).write_bytes(local)
        for link in links:
            (draft / link.name).symlink_to(link)
        try:
            draft.rename(directory)
        except OSError:  # Another process was first.
            shutil.rmtree(draft)
    return directory
