"""The settings that `lvm` runs under: the host's, with a few of ours on top.

Some are read before the command line is, and a shell reloads everything for a `--config`. So LVM gets a
directory of its own, with copies of the host's files. Ours are at the end of every configuration file, since
LVM sets its logging up from the first alone, and lets the last win in all else. The devices file is a copy
too, since LVM rewrites it, and renames it if it is not in use. What the `screen` hides is written into these
copies, so there is another directory whenever that changes.
"""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from csi_driver.host import locks, udev
from csi_driver.host.programs import Environment, run_hot
from csi_driver.lvm import nodes, system_id, unwritable
from csi_driver.lvm.screen import Screen

# The host's lvm.conf applies, filters and locking above all. These are the settings with which it could
# change the shape of a report, or regroup the extents that a command names.
SHAPE = (
    'report{buffered=1 compact_output=0 compact_output_cols="" list_item_separator="," '
    "mark_hidden_devices=0 prefixes=0 columns_as_rows=0 headings=1} "
    'log{silent=0 verbose=0 command_names=0 prefix=" " indent=1} '
    'allocation{cling_tag_list=["@headroom.none"] maximise_cling=1}'
)
# A shell tells how a command went only in its log. Ending asynchronous I/O takes longer than most commands.
# Every tag is a commit, and LVM would keep the whole metadata from before each for a month.
_TUNING = """
report{output_format="json"}
log{report_command_log=1 command_log_selection="all" command_log_sort="log_seq_num"
    command_log_cols="log_type,log_context,log_ret_code,log_message"}
global{use_aio=0}
backup{archive=0}
"""
# With `allocate`, a dmeventd that inherits these would rebuild a leg on any disk, even another class's.
_NO_REPAIRS = 'activation{raid_fault_policy="warn"}'
_PLAIN = f'{SHAPE} log{{report_command_log=0}} report{{output_format="basic"}}'
_ACCEPTS_ALL = re.compile(r'("a.\.\*/?.")?')
_ACCEPTS_SOME = re.compile('(^|,) *"a')
# Others of the directories are removed, the longest unused first.
_KEPT_DIRECTORIES = 32
_DMEVENTD_PID = Path("/run/dmeventd.pid")
# These would shape or redirect the output too.
_UNSET = dict.fromkeys(("LVM_COMMAND_PROFILE", "LVM_OUT_FD", "LVM_ERR_FD", "LVM_REPORT_FD"))
_ASKED = (
    "global/activation",
    "global/thin_check_options",
    "global/system_id_source",
    "global/locking_dir",
    "activation/raid_fault_policy",
    "devices/filter",
    "devices/global_filter",
    "devices/issue_discards",
    "devices/scan",
    "devices/scan_lvs",
    "devices/use_devicesfile",
    "devices/devicesfile",
    "backup/backup",
    "backup/backup_dir",
)
# The host's LVM may be built to use a devices file, as that of RHEL 9 is. Its lvm.conf has the default in a
# comment. With no such comment, the file's being there has to do.
_NO_DEVICES_FILE = re.compile(rb"^[ \t]*# use_devicesfile = 0", re.MULTILINE)
# They are nearly all of lvm.conf, and /run/lock is small.
_COMMENT = re.compile(rb"^[ \t]*(#.*)?\n", re.MULTILINE)

_Stamp = tuple[int, int, int] | None


@dataclass(frozen=True, eq=False)
class Settings:
    # False where LVM is set to work without device-mapper.
    activation: bool
    scans_volumes: bool
    # Whether LVM discards the extents that it frees. They may then read as anything.
    discards_freed: bool
    # Whether /dev/mapper is left to udev. See `nodes`.
    under_udev: bool
    # None if backups are off.
    backup_directory: Path | None
    # The host's, which need not exist.
    devices_file: Path
    uses_devices_file: bool
    # Empty if the driver has found the host's ID out.
    system_id_source: str
    # Those of other hosts whose groups LVM may use.
    extra_system_ids: frozenset[str]
    locking_directory: Path
    # The host's.
    raid_fault_policy: str
    stamps: tuple[tuple[str, _Stamp], ...]
    # For the directory, by their names there, and as yet without the screen.
    files: Mapping[str, bytes]
    profiles: Path
    # The filter that gets the screen's patterns, and the host's own patterns there.
    filter: tuple[str, str]
    # If not, LVM may know a device only by its links.
    scans_all_of_dev: bool

    @property
    def lists_devices(self) -> bool:
        """Whether LVM uses only the disks that are in the devices file."""
        return self.uses_devices_file and f"devices/{self.devices_file.name}" in self.files

    @property
    def environment(self) -> Environment:
        """For a command that starts now. It takes a look at the host's devices."""
        return self.environment_behind(Screen.now(self.scans_volumes))

    def environment_behind(self, screen: Screen) -> Environment:
        files, listed = dict(self.files), f"devices/{self.devices_file.name}"
        if self.lists_devices:
            files[listed] = screen.devices_file(files[listed])
        else:
            key, own = self.filter
            every_path = bool(_ACCEPTS_SOME.search(own)) or not self.scans_all_of_dev
            patterns = ",".join(filter(None, (screen.patterns(every_path), own)))
            ours = f"devices{{{key}=[{patterns}]}}\n".encode()
            files |= {name: contents + ours for name, contents in files.items() if "/" not in name}
        environment = {**_UNSET, "LVM_SYSTEM_DIR": str(_directory_of(files, self.profiles))}
        return environment | ({"DM_DISABLE_UDEV": None} if self.under_udev else {})

    @property
    def stand(self) -> bool:
        return all(_stamp(path) == stamp for path, stamp in self.stamps)


_lock = threading.Lock()
_current: Settings | None = None


def current() -> Settings:
    """The same object for as long as the host's files are unchanged, and the same disks refuse writes."""
    global _current
    with _lock:
        host = os.environ.get("LVM_SYSTEM_DIR", "/etc/lvm") or os.devnull
        if _current is None or _current.stamps[0][0] != host or not _current.stand:
            _current = _read(host)
        return _current


@functools.cache
def segment_types() -> frozenset[str]:
    """Those that LVM was built with."""
    return frozenset(run_hot("lvm", "segtypes", "--config", _PLAIN, environment=_UNSET).split())


def _stamp(path: str) -> _Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116  (Every GetCapacity comes here.)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def _read(directory: str) -> Settings:
    stamps = [(path, _stamp(path)) for path in (directory, str(udev.CONTROL), str(unwritable.DIRECTORY))]
    host = Path(directory).absolute()
    stamps += [(str(path), _stamp(str(path))) for path in host.glob("devices")]
    configurations, devices = (
        sorted(filter(Path.is_file, host.glob(pattern))) for pattern in ("lvm*.conf", "devices/*")
    )
    stamps += [(str(path), _stamp(str(path))) for path in (*configurations, *devices)]
    values = _ask("--typeconfig=full", *_ASKED)
    # Lists have no default, and LVM refuses to be asked for one that is not set.
    written = _ask("--typeconfig=current", "--mergedconfig")
    activation = values["activation"] != "0"
    under_udev = activation and udev.is_running()
    # The default is beside the configuration, and so would move with it.
    ours = f"\n{SHAPE}{_TUNING}{_NO_REPAIRS} backup{{backup_dir={values['backup_dir']}}}\n"
    if re.findall('"(.+?)"', values["thin_check_options"]) == ["-q"]:
        # As on Debian. A pool that is marked for a check would stay read-only even after it has passed one.
        ours += 'global{thin_check_options=["-q","--clear-needs-check-flag"]}\n'
    if under_udev:
        ours += _for_udev(written.get("preferred_names", ""))
    devices_file, source = (
        host / "devices" / values["devicesfile"].strip('"'),
        values["system_id_source"].strip('"'),
    )
    uses_devices_file = values["use_devicesfile"] != "0"
    if "use_devicesfile" not in written and devices_file in devices:
        uses_devices_file = not any(_NO_DEVICES_FILE.search(path.read_bytes()) for path in configurations)
        ours += f"devices{{use_devicesfile={uses_devices_file:d}}}\n"
    if (own_id := system_id.of_host(source, written.get("system_id_file", "").strip('"'))) is not None:
        # LVM leaves these characters out too.
        source, own_id = "", re.sub("[^A-Za-z0-9._+-]", "", own_id)
        ours += f'global{{system_id_source="lvmlocal"}} local{{system_id="{own_id}"}}\n'
    files = {"lvm.conf": ours.encode()}
    files |= {path.name: _COMMENT.sub(b"", path.read_bytes()) + ours.encode() for path in configurations}
    files |= {f"devices/{path.name}": path.read_bytes() for path in devices}
    return Settings(
        activation=activation,
        scans_volumes=values["scan_lvs"] != "0",
        discards_freed=values["issue_discards"] != "0",
        under_udev=under_udev,
        backup_directory=Path(values["backup_dir"].strip('"')) if values["backup"] != "0" else None,
        devices_file=devices_file,
        uses_devices_file=uses_devices_file,
        system_id_source=source,
        extra_system_ids=frozenset(re.findall('"(.*?)"', written.get("extra_system_ids", ""))),
        locking_directory=Path(values["locking_dir"].strip('"')),
        raid_fault_policy=values["raid_fault_policy"].strip('"'),
        stamps=tuple(stamps),
        files=files,
        profiles=host / "profile",
        filter=_filter_to_extend(values),
        scans_all_of_dev=bool(re.search('"/dev/?"', values["scan"])),
    )


def _ask(*arguments: str) -> dict[str, str]:
    answer = run_hot("lvm", "lvmconfig", *arguments, "--config", _PLAIN, environment=_UNSET)
    return dict(line.strip().partition("=")[::2] for line in answer.splitlines())


def _filter_to_extend(values: dict[str, str]) -> tuple[str, str]:
    """A device must pass both. One that accepts nothing by name is preferred: see `Screen.patterns`."""
    written = ((key, values[key].removeprefix("[").removesuffix("]")) for key in ("filter", "global_filter"))
    own = ((key, "" if _ACCEPTS_ALL.fullmatch(patterns) else patterns) for key, patterns in written)
    return min(own, key=lambda each: bool(_ACCEPTS_SOME.search(each[1])))


def _for_udev(preferred_names: str) -> str:
    """udev makes the host's links, LVM makes its own nodes, and neither waits for the other."""
    # With another directory, LVM would call a disk /dev/dm-3 rather than by its name in /dev/mapper.
    names = ",".join(filter(None, (preferred_names.strip("[]"), '"^/dev/mapper/"')))
    return (
        "activation{udev_rules=1 udev_sync=0 verify_udev_operations=1}\n"
        f'devices{{dir="{nodes.DIRECTORY}" preferred_names=[{names}]}}\n'
    )


def _directory_of(files: dict[str, bytes], profiles: Path) -> Path:
    """Named after what it is made from, so that processes can share it. dmeventd may inherit it."""
    digest = hashlib.sha256(repr((files, profiles)).encode()).hexdigest()[:16]
    directory = locks.DIRECTORY / f"lvm.{digest}"
    try:
        os.utime(directory)
    except FileNotFoundError:
        locks.DIRECTORY.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=locks.DIRECTORY))
        (draft / "devices").mkdir()
        (draft / profiles.name).symlink_to(profiles)
        for name, contents in files.items():
            (draft / name).write_bytes(contents)
        try:
            draft.rename(directory)
        except OSError:  # Another process was first.
            shutil.rmtree(draft)
        _remove_unused_directories()
    return directory


def _remove_unused_directories() -> None:
    inherited = b""
    with contextlib.suppress(OSError, ValueError):
        inherited = Path(f"/proc/{int(_DMEVENTD_PID.read_text())}/environ").read_bytes()
    with contextlib.suppress(FileNotFoundError):  # Another process is doing the same.
        by_use = sorted(locks.DIRECTORY.glob("lvm.*"), key=lambda each: each.stat().st_mtime_ns)
        for directory in by_use[:-_KEPT_DIRECTORIES]:
            if bytes(directory) not in inherited:
                shutil.rmtree(directory)
