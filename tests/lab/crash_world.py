"""The node on which tests/lab/test_crashes.py plays its scenarios, and what must hold after each fault."""

import functools

import grpc

from tests.lab.contents import read
from tests.lab.disks import lvs, mapped_devices, run
from tests.lab.driver import eventually, patiently
from tests.lab.faults import PATIENCE, Injector
from tests.lab.legs import check_when_healthy
from tests.lab.mishaps import disks_of
from tests.lab.rig import SECRETS, class_on, device_of, noise, write
from tests.pools import EXTENT, MIB, MIRROR, THIN

SLOTS = 4
TENANT_BYTES = MIB // 2


class World:
    """A tenant writes to a file of `source` all the time."""

    def __init__(self, rig, kind):
        self.rig, self.injector, self.fault = rig, Injector(rig.directory / "faults", scrubs_vary=True), None
        self.thin, self.encrypted = kind == "thin", kind == "encrypted"
        if self.encrypted:
            self.group = rig.group(20, 20, noisy=True)
            settings = class_on(self.group, MIRROR, maxVolumes=SLOTS, encrypted=True)
        elif self.thin:
            self.group = rig.group(70, noisy=True)
            settings = class_on(self.group, THIN | {"size": "240Mi", "overprovision": 8}, maxVolumes=SLOTS)
        else:
            # Whatever is over 5 extents spans two disks in each leg, and so is built in steps.
            self.group = rig.group(*[6] * 4, noisy=True)
            settings = class_on(self.group, MIRROR, maxVolumes=SLOTS)
        self.driver = rig.driver({"main": settings}, environment=self.injector.environment, options=PATIENCE)
        self.driver.secrets = SECRETS if self.encrypted else {}
        self.source = self.driver.create("source", EXTENT).volume_id
        self.data = write(self.driver.attach(self.source) / "file", noise(MIB // 4).hex().encode())
        self.total = self.driver.figures()[0]
        self._tenants = {}
        self.tenant = self.move_in(self.source)
        self._power_is_due = False

    def move_in(self, id_):
        """A tenant for this staged ext4 volume."""
        self._tenants[id_] = self.rig.tenant(self.driver.staging(id_) / "tenant", TENANT_BYTES)
        # So that a copy which is read without its journal has the file.
        for option in ("--freeze", "--unfreeze"):
            run("fsfreeze", option, self.driver.staging(id_))
        return self._tenants[id_]

    def move_out(self, id_):
        tenant = self._tenants.pop(id_)
        tenant.stop()
        tenant.check()

    def attempt(self, call):
        """Make the call under the fault, and retry as an orchestrator would until all work is done."""
        self.injector.arm(self.fault)
        self._power_is_due = bool(self.fault) and self.fault.kind == "power-cut"
        earliest = self.tenant.moment
        result = self._persist(call)
        self._during_the_call = earliest, self.tenant.moment
        eventually(self._is_quiet)
        self.injector.disarm()
        self.found = self.injector.faults_in_trace()
        again = self._persist(call)
        self._check_ledger()
        self._persist(self._check_the_data)
        return result, again

    def _persist(self, call):
        errors = []
        while len(errors) < 3:
            self._revive()
            try:
                return patiently(call)
            except grpc.RpcError as error:
                errors.append(error.details())
                assert self.injector.fired, errors
                if self.fault.kills:
                    eventually(lambda: not self.driver.running)
        raise AssertionError(errors)

    def _revive(self):
        if self.driver.running:
            return
        if not self._power_is_due:
            self.driver.start()
            return
        self._power_is_due = False
        self.rig.reboot(self.driver)
        for id_, tenant in self._tenants.items():
            patiently(functools.partial(self.driver.stage, id_))
            tenant.start()
        self.driver.publish(self.source)

    def _is_quiet(self):
        self._revive()
        # The disks show a hung command's work before the driver can know that it has ended.
        hung = self.injector.hanging
        # The driver may be killed just now with an encrypted volume suspended. A scan of its open device
        # would wait for the driver, which only this thread can start again.
        disks = [f"--devices={disk.path}" for disk in self.group.disks]
        rows = lvs(*disks, self.group.name, fields="lv_name,lv_tags")
        rows = [row for row in rows if row["lv_name"] != "pool"]
        if hung or self.injector.hanging:
            return False
        return all("state=ready" in row["lv_tags"] and not row["lv_name"].startswith("tmp") for row in rows)

    def _check_ledger(self):
        def look():
            sizes = [volume.capacity_bytes for volume in self.driver.volumes().values()]
            sizes += [snapshot.size_bytes for snapshot in self.driver.snapshots().values()]
            return sizes, self.driver.figures()

        sizes, figures = self._persist(look)
        assert figures == (self.total, self.total - sum(sizes) if len(sizes) < SLOTS else 0)
        assert len(self.group.volumes() - {"pool"}) == len(sizes)
        self.group.check_legs_apart()

    def _check_the_data(self):
        ids = self.driver.volumes()
        for tenant in self._tenants.values():
            tenant.check()
        for id_ in () if self.thin else ids:
            # After a boot, a volume that nobody has staged need not be active.
            if not self.driver.condition(id_).message.startswith("inactive"):
                check_when_healthy(self.driver, id_)

    def lose_a_disk(self):
        """The source's first leg, which the kernel reads from by choice."""
        if not self.thin:
            disks_of(self.group, f"{self.source.partition('.')[0]}_rimage_0")[0].fail()
            self.tenant.check()
            assert read(self.driver.target(self.source) / "file") == self.data

    def made(self, call):
        first, again = self.attempt(call)
        assert first == again
        return first

    def remove(self, *ids):
        for id_ in ids:
            self.driver.delete(id_)
        eventually(self._is_quiet)

    def state(self):
        assert (self.driver.target(self.source) / "file").read_bytes() == self.data
        return self.group.volumes(), sorted(self.rig.mounts()), mapped_devices()

    def check_copy(self, id_, between=None):
        """It holds the source as it was at one moment: by default, one during the last attempt's call."""
        device = device_of(self.group, id_)
        if self.encrypted:
            run("cryptsetup", "open", device, "copy", input=f"{SECRETS['passphrase']}\n")
            device = "/dev/mapper/copy"
            run("e2fsck", "-p", "-E", "journal_only", device)
        assert run("debugfs", "-R", "cat /file", device).encode() == self.data
        written = run("debugfs", "-R", "cat /tenant", device).encode()
        self.tenant.check_copy(written, *(between or self._during_the_call))
        if self.encrypted:
            run("cryptsetup", "close", "copy")

    @functools.cached_property
    def kept_snapshot(self):
        """Its ID, and the moments between which it was taken."""
        earliest = self.tenant.moment
        return self.driver.snapshot("kept", self.source).snapshot_id, (earliest, self.tenant.moment)
