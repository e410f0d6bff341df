"""`make demo`: the two figures, why they are what they are, a volume's life and a bad day, on real LVM."""

from csi_driver.cli.main import main as command
from tests.lab.mishaps import await_healthy
from tests.lab.rig import Rig, class_on, write
from tests.pools import EXTENT, GIB, MIB, MIRROR

DISKS_GIB = (100, 10)


def headroom(driver, line):
    print(f"$ headroom {line}", flush=True)
    command([*line.split(), "--config", str(driver.config)], standalone_mode=False)
    print()


def show(driver):
    total, available = driver.figures()
    print(f"    total {total // MIB} MiB, available {available // MIB} MiB\n")
    return total, available


def serve(rig):
    group = rig.group(*(size * GIB // EXTENT for size in DISKS_GIB), name="data")
    return group, rig.driver({"safe": class_on(group, MIRROR, maxVolumes=8)})


def bad_day(rig, group, driver):
    id_ = driver.create("database", 16 * MIB).volume_id
    write(driver.attach(id_) / "ledger", b"synced before the disk failed")
    await_healthy(driver, id_)
    print(f"Now a bad day. A new mirror holds a file, and is {driver.condition(id_).message}.")
    group.disks[0].fail()
    rig.reboot(driver)
    print(f"The disk {group.disks[0].path} failed, and the node rebooted.")
    text = (driver.attach(id_) / "ledger").read_text()
    assert text == "synced before the disk failed"
    print(f"Mounted the mirror on its other leg, and read the file back: {text!r}")
    condition = driver.stats(id_).volume_condition
    assert condition.abnormal
    print(f"Its condition, as the kubelet gets it:\n\n    {condition.message}\n")


def main():
    with Rig() as rig:
        print(f"A mirrored class for up to 8 volumes, on disks of {' and '.join(map(str, DISKS_GIB))} GiB:")
        group, driver = serve(rig)
        total, available = show(driver)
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
        assert not group.volumes()
        bad_day(rig, group, driver)
    print("The lab's disks are gone. None of this machine's was touched.")


if __name__ == "__main__":
    main()
