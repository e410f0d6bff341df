"""`make demo`: blank disks, two classes on them, a volume's life and a bad day, on real LVM."""

import click

from csi_driver.cli.main import main as command
from tests.lab.disks import disk_of
from tests.lab.driver import eventually
from tests.lab.legs import check_when_healthy
from tests.lab.mishaps import await_healthy
from tests.lab.rig import Rig, class_on, write
from tests.pools import EXTENT, GIB, MIB, MIRROR

DISKS_GIB = (100, 10)


def headroom(driver, line):
    print(f"$ headroom {line}", flush=True)
    command([*line.split(), "--config", str(driver.config)], standalone_mode=False)
    print()


def replace_missing(driver, new):
    """On a busy emulated processor, a scan can be so late that the command takes a disk to hang."""

    def succeeds():
        try:
            headroom(driver, f"replace missing {new.path} --apply")
        except click.ClickException as error:
            if "does not answer" not in error.message:
                raise
            print(f"Error: {error.message}\n")
            return False
        return True

    eventually(succeeds)


def show(driver, of="safe"):
    total, available = driver.figures(of)
    print(f"    {of}: total {total // MIB} MiB, available {available // MIB} MiB\n")
    return total, available


def serve(rig):
    group = rig.blank_group(*(size * GIB // EXTENT for size in DISKS_GIB), name="data")
    classes = {
        "safe": class_on(group, MIRROR, share="50%", maxVolumes=8),
        "scratch": class_on(group, share="50%", wipe="none"),
    }
    return group, rig.driver(classes, groups=group.listed)


def fill_the_neighbour(driver):
    before = driver.figures("safe")
    total, _ = show(driver, "scratch")
    id_ = driver.create("everything", total, "block", of="scratch").volume_id
    print("Filled scratch with one volume:")
    assert show(driver, "scratch") == (total, 0)
    assert show(driver) == before
    print("The figures of safe have not moved.\n")
    return id_


def bad_day(rig, group, driver):
    id_ = driver.create("database", 16 * MIB).volume_id
    write(driver.attach(id_) / "ledger", b"synced before the disk failed")
    await_healthy(driver, id_)
    print(f"Now a bad day. A new mirror holds a file, and is {driver.condition(id_).message}.")
    tenant = rig.tenant(driver.target(id_) / "journal", MIB)
    print("A tenant makes one synced write after another to it, and notes each that is acknowledged.")
    tenant.check()
    before = driver.figures("safe")
    group.disks[0].fail()
    tenant.check()
    rig.reboot(driver)
    print(f"The disk {group.disks[0].path} failed. The tenant wrote on, until the node rebooted.")
    text = (driver.attach(id_) / "ledger").read_text()
    assert text == "synced before the disk failed"
    print(f"Mounted the mirror on its other leg, and read the file back: {text!r}")
    tenant.start().check()
    print(f"The tenant finds its {tenant.acknowledged} writes so far, and goes on.")
    condition = driver.stats(id_).volume_condition
    assert condition.abnormal
    print(f"Its condition, as the kubelet gets it:\n\n    {condition.message}\n")
    new = disk_of(DISKS_GIB[0] * GIB // EXTENT)
    print(f"A new disk is plugged in, as {new.path}. One command does the rest:\n")
    replace_missing(driver, new)
    assert (driver.condition(id_).message, driver.figures("safe")) == ("healthy", before)
    print("The mirror stayed mounted, and is healthy again. The figures are those from before the failure.")
    check_when_healthy(driver, id_)
    group.disks[1].fail()
    tenant.check()
    print(f"Its legs were read, and are equal. Then {group.disks[1].path} failed, leaving only the new disk.")
    tenant.stop()
    tenant.check()
    print(f"The tenant made {tenant.acknowledged} synced writes, and read each back. No write was lost.")


def main():
    with Rig() as rig:
        sizes = " and ".join(map(str, DISKS_GIB))
        print(f"Blank disks of {sizes} GiB. The driver makes a group of them, and gives")
        print("half of each to safe, a mirror for up to 8 volumes, and half to scratch, which is linear:")
        group, driver = serve(rig)
        total, available = show(driver)
        filler = fill_the_neighbour(driver)
        headroom(driver, "explain safe --add-disk 100Gi")

        volume = driver.create("demo", 100_000_000)
        size = volume.capacity_bytes
        print(f"Asked for 100,000,000 bytes, and got {size // MIB} MiB, with a leg on each disk:\n")
        headroom(driver, "volumes")

        file = driver.attach(volume.volume_id) / "greeting"
        write(file, b"hello from a mirror")
        print(f"Mounted it, wrote a file and read it back: {file.read_text()!r}")
        assert show(driver) == (total, available - size)
        print(f"Available fell by exactly {size // MIB} MiB, and the total stood still.")

        driver.detach(volume.volume_id)
        driver.delete(volume.volume_id)
        driver.await_available(available)
        print("Unmounted, deleted and wiped:")
        assert show(driver) == (total, available)
        driver.delete(filler)
        assert eventually(lambda: not group.volumes())
        bad_day(rig, group, driver)
    print("The lab's disks are gone. None of this machine's was touched.")


if __name__ == "__main__":
    main()
