"""The guest's half of tests/host/test_power_cut.py: check the journal's promises, then work and make more.

A promise is a line of JSON, printed only after the driver or the filesystem has acknowledged it.
"""

import itertools
import json
import os
import sys
import threading
import time
import traceback
from pathlib import Path

from tests.lab.disks import lvs, run
from tests.lab.driver import eventually
from tests.lab.rig import Rig, class_on, noise, write
from tests.pools import EXTENT, MIRROR, THIN

SIZE = 4 * EXTENT
KEEP = 2


def promise(what, id_, **more):
    os.write(1, json.dumps({"what": what, "id": id_, **more}).encode() + b"\n")
    # The line must have left the guest before anything is done that depends on its being known.
    time.sleep(0.3 if what == "deleting" else 0)


def promised(journal):
    """By ID, the files that each volume and snapshot must hold."""
    files = {}
    for line in map(json.loads, journal.read_text().splitlines()):
        if line["what"] == "created":
            files[line["id"]] = []
        elif line["what"] == "wrote":
            files[line["id"]].append(line["file"])
        elif line["what"] == "snapshot taken":
            files[line["id"]] = line["files"]
        else:
            files.pop(line["id"], None)
    return files


def check(driver, groups, files, boot):
    def quiet():
        rows = [row for group in groups.values() for row in lvs(group.name, fields="lv_name,lv_tags")]
        return all(row["lv_name"] == "pool" or "state=ready" in row["lv_tags"] for row in rows) and not any(
            row["lv_name"].startswith("tmp") for row in rows
        )

    eventually(quiet, 300)
    present = {*driver.volumes(), *driver.snapshots()}
    assert set(files) <= present
    assert sum(len(group.volumes() - {"pool"}) for group in groups.values()) == len(present)
    assert sum(total - available for total, available in map(driver.figures, groups)) == SIZE * len(present)
    for id_, names in files.items():
        volume = id_ if id_.startswith("vol") else driver.create(f"{boot} {id_}", 0, source=id_).volume_id
        path = driver.stage(volume)
        assert all((path / name).read_bytes() == noise(8192, name) for name in names), id_
        driver.unstage(volume)
        present.add(volume)
    for id_ in present:
        promise("deleting", id_)
        driver.delete(id_)
    for group in groups.values():
        group.check_legs_apart()


def work(driver, of, boot):
    made = []
    for number in itertools.count():
        id_ = driver.create(f"{of} {boot} {number}", SIZE, of=of).volume_id
        promise("created", id_)
        path, names = driver.stage(id_), []

        def write_files(count, path=path, names=names, id_=id_):
            directory = os.open(path, os.O_RDONLY)
            for _ in range(count):
                name = str(len(names))
                write(path / name, noise(8192, name))
                os.fsync(directory)
                promise("wrote", id_, file=name)
                names.append(name)
                time.sleep(0.1)
            os.close(directory)

        write_files(3)
        writer, before = threading.Thread(target=write_files, args=(30,)), list(names)
        writer.start()
        snapshot = driver.snapshot(f"{of} {boot} {number}", id_, wait=False).snapshot_id
        promise("snapshot taken", snapshot, files=before)
        writer.join()
        driver.unstage(id_)
        made += [id_, snapshot]
        while len(made) > KEEP:
            promise("deleting", made[0])
            driver.delete(made.pop(0))


def fail(failure):
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main():
    journal, boot = Path(sys.argv[1]), int(sys.argv[2])
    rig = Rig()
    # Disks are carved in the same order at every boot, and so are the same disks.
    groups = {"mirror": rig.group(90, 60, 40, create=boot == 0), "thin": rig.group(80, create=boot == 0)}
    layouts = {"mirror": MIRROR, "thin": THIN | {"size": "280Mi", "overprovision": 2}}
    driver = rig.driver({name: class_on(groups[name], layouts[name], maxVolumes=16) for name in groups})
    try:
        check(driver, groups, promised(journal), boot)
    except BaseException:
        print(driver.log[-4000:], run("lvm", "lvs", "--all", "-o", "+lv_tags"))
        raise
    print("checked")
    if "last" not in sys.argv:
        threading.excepthook = fail
        for of in groups:
            threading.Thread(target=work, args=(driver, of, boot)).start()


if __name__ == "__main__":
    main()
