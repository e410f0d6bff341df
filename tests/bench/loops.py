"""Volume groups on loop devices of sparse files, each under LVM settings that see no other disk."""

import contextlib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.pools import GIB

SETTINGS = """
devices {{ global_filter=["a|^{disk}$|", "r|.*|"] use_devicesfile=0 hints="none" }}
global {{ activation=0 use_aio={aio} locking_dir="{home}/locks" }}
backup {{ backup_dir="{home}/backup" archive_dir="{home}/archive" }}
"""


@dataclass
class LoopGroup:
    name: str
    home: Path

    @property
    def environment(self):
        return os.environ | {"LVM_SYSTEM_DIR": str(self.home / "etc"), "LVM_SUPPRESS_FD_WARNINGS": "1"}

    def run(self, *command, **options):
        options = {"check": True, "capture_output": True, "text": True} | options
        return subprocess.run(command, env=self.environment, **options).stdout


@contextlib.contextmanager
def loop_group(home, aio):
    (home / "etc").mkdir(parents=True)
    with (home / "disk").open("wb") as file:
        file.truncate(64 * GIB)
    group = LoopGroup(f"bench{os.getpid()}{home.name}", home)
    disk = group.run("losetup", "--find", "--show", home / "disk").strip()
    try:
        (home / "etc/lvm.conf").write_text(SETTINGS.format(disk=disk, home=home, aio=int(aio)))
        group.run("lvm", "vgcreate", "--metadatasize=8m", group.name, disk)
        yield group
    finally:
        group.run("losetup", "--detach", disk)
