"""`make demo`: the two figures, and a volume's life, on real LVM."""

from tests.lab.disks import run
from tests.lab.rig import Rig, write
from tests.pools import EXTENT, MIB, MIRROR

DISKS_MIB = (600, 400, 200)


def show(driver):
    total, available = driver.figures()
    print(f"    total {total // MIB} MiB, available {available // MIB} MiB\n")
    return total, available


def main():
    with Rig() as rig:
        print(f"A mirrored class for up to 8 volumes, on disks of {', '.join(map(str, DISKS_MIB))} MiB:")
        group, driver = rig.serve(*(size * MIB // EXTENT for size in DISKS_MIB), layout=MIRROR, maxVolumes=8)
        total, available = show(driver)

        volume = driver.create("demo", 100_000_000)
        size = volume.capacity_bytes
        print(f"Asked for 100,000,000 bytes, and got {size // MIB} MiB. Its legs are on separate disks:")
        print(run("lvm", "lvs", "--all", "-o", "lv_name,lv_size,devices", group.name))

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
    print("The lab's disks are gone. None of this machine's was touched.")


if __name__ == "__main__":
    main()
