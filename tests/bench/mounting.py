"""From a create to a mounted ext4 filesystem, beside metal-stack's commands. It runs inside the lab."""

import os
import statistics
from collections import defaultdict
from pathlib import Path

from tests.bench.calls import p99, timed
from tests.bench.contenders import MetalStack
from tests.bench.loops import LoopGroup
from tests.lab.disks import run
from tests.lab.rig import Rig, class_on
from tests.pools import EXTENT, GIB

ROUNDS = 15


def settings_in(home, aio):
    """The lab's own settings, with asynchronous I/O on, as LVM ships, or off."""
    (home / "etc").mkdir(parents=True)
    text = Path("/etc/lvm/lvm.conf").read_text().replace("use_aio=0", f"use_aio={int(aio)}")
    (home / "etc/lvm.conf").write_text(text)
    return home


def main():
    os.environ["LVM_SUPPRESS_FD_WARNINGS"] = "1"
    with Rig() as rig:
        environment = {"LVM_SYSTEM_DIR": str(settings_in(rig.directory / "ours", True) / "etc")}
        settings = class_on(rig.group(2 * GIB // EXTENT), wipe="none")
        driver = rig.driver({"main": settings}, environment=environment)
        peers = {
            name: MetalStack(
                LoopGroup(rig.group(2 * GIB // EXTENT).name, settings_in(rig.directory / str(aio), aio))
            )
            for name, aio in (("metal-stack's commands", True), ("the same, use_aio=0", False))
        }

        def ours():
            id_ = driver.create("v", GIB).volume_id
            driver.attach(id_)
            return id_

        samples, target = defaultdict(list), rig.directory / "target"
        for _ in range(ROUNDS):
            id_ = timed(samples["Headroom"], ours)
            driver.detach(id_)
            driver.delete(id_)
            for name, peer in peers.items():
                timed(samples[name], lambda peer=peer: peer.mount(peer.create("v", GIB), target))
                run("umount", target)
                target.rmdir()
                peer.delete("v")
    print("From create to mounted: median / p99 in ms (median as a multiple of Headroom's)")
    for name, each in samples.items():
        ratio = statistics.median(each) / statistics.median(samples["Headroom"])
        print(f"{name:24} {statistics.median(each):6.0f} / {p99(each):.0f} ({ratio:.2f})")


if __name__ == "__main__":
    main()
