"""A real database on a mirror, at work while both of the mirror's disks are exchanged."""

import re
import signal

import pytest

from tests.lab.commands import as_json, headroom
from tests.lab.disks import disk_of
from tests.lab.driver import eventually
from tests.lab.postgres import Postgres
from tests.lab.rig import class_on
from tests.pools import EXTENT, MIRROR

pytestmark = pytest.mark.long

DISK_EXTENTS, VOLUME_EXTENTS = 40, 28
TOTALS = """
select (select count(*) from pgbench_history), (select sum(delta) from pgbench_history),
    (select sum(abalance) from pgbench_accounts), (select sum(tbalance) from pgbench_tellers),
    (select sum(bbalance) from pgbench_branches)
"""


def test_no_commit_is_lost_while_a_standby_steps_in_and_the_other_disk_is_drained(rig, record_count):
    group, standby = rig.group(DISK_EXTENTS, DISK_EXTENTS), disk_of(DISK_EXTENTS)
    first, second = group.disks
    # At this rate the rebuild and the move each last for many transactions.
    upkeep = {"standby": [standby.path], "repairAfter": "2s", "backgroundRate": "24Mi"}
    driver = rig.driver({"main": class_on(group, MIRROR)}, groups={group.name: upkeep})
    id_ = driver.create("db", VOLUME_EXTENTS * EXTENT).volume_id
    postgres = Postgres(rig, driver.stage(id_))
    postgres.create()
    postgres.start()
    postgres.run("pgbench", "--initialize", "--init-steps=dtGp")

    def is_whole_on(*disks):
        if driver.condition(id_).message != "healthy":
            return False
        listed = {each["path"]: each["state"] for each in as_json(driver, "disks")["disks"]}
        return {path for path, state in listed.items() if state == "ok"} == {disk.path for disk in disks}

    def committed():
        assert bench.poll() is None, bench.stdout.read() + postgres.log
        return postgres.numbers("select count(*) from pgbench_history")[0]

    eventually(lambda: is_whole_on(first, second))
    before = driver.figures()
    # The rate leaves the one processor time for the rest.
    bench = postgres.bench("--rate=30")
    try:
        counts = [eventually(committed)]
        first.fail()
        eventually(lambda: is_whole_on(standby, second) and driver.figures() == before, 300)
        counts.append(committed())
        third = group.add_disk(DISK_EXTENTS)
        headroom(driver, "drain", second.path, "--apply")
        counts.append(committed())
        assert is_whole_on(standby, third)
        second.fail()
        counts.append(eventually(lambda: (now := committed()) > counts[-1] and now))
        bench.send_signal(signal.SIGALRM)
        summary = bench.communicate(timeout=120)[0]
    finally:
        bench.kill()
        bench.wait()
    assert bench.returncode == 0, summary
    assert counts == sorted(set(counts))
    seen = int(re.search(r"transactions actually processed: (\d+)", summary)[1])
    record_count("transactions that pgbench committed", seen)

    rig.reboot(driver)
    postgres = Postgres(rig, driver.stage(id_))
    postgres.start()
    assert "automatic recovery in progress" in postgres.log
    count, *balances = postgres.numbers(TOTALS)
    assert count == seen
    assert len(set(balances)) == 1
    postgres.run("pg_ctl", "stop", "--wait", "--timeout=300")
    postgres.run("pg_checksums", "--check")
    eventually(lambda: is_whole_on(standby, third))
    assert driver.figures() == before
    group.check_legs_apart()
