"""A pod that appends numbered records to a file on its claim, and logs each one that has been synced."""

import base64
import gzip

from tests.cluster import workloads
from tests.cluster.plane import eventually

RECORD_BYTES = 64 << 10
# After a restart it goes on behind what it finds, and so mends nothing. Any error ends it.
_SCRIPT = f"""
file=/$0/records
touch $file
number=$(($(stat -c %s $file) / {RECORD_BYTES}))
while :; do
    yes $(printf %07d $number) | dd of=$file bs={RECORD_BYTES} count=1 seek=$number \\
        iflag=fullblock oflag=direct conv=notrunc,fsync status=none
    echo $number $(cut -d' ' -f1 /proc/uptime)
    number=$((number + 1))
done
"""


class Scribe:
    def __init__(self, plane, name):
        """Its claim has the same name."""
        self._plane, self.name = plane, name
        pod = workloads.pod(name, [name], scheduler="default-scheduler")
        pod["spec"]["containers"][0]["command"] = ["sh", "-ec", _SCRIPT, name]
        plane.create("pods", pod)

    @property
    def restarts(self):
        return self._plane.get("pods", self.name)["status"]["containerStatuses"][0]["restartCount"]

    def synced(self):
        """Since its last start: by each record's number, the node's uptime when it was synced."""
        lines = map(str.split, self._plane.kubectl("logs", self.name).splitlines())
        return {int(number): float(moment) for number, moment in lines}

    def seconds_for(self, count):
        """Wait for so many more records."""
        first = max(eventually(self.synced, 420, pause=1))
        eventually(lambda: first + count in self.synced(), 420, pause=1)
        times = self.synced()
        return times[first + count] - times[first]

    def check(self):
        """Every record up to the last that it has logged is on the volume."""
        count = max(self.synced()) + 1
        read = f"dd if=/{self.name}/records bs={RECORD_BYTES} count={count} iflag=direct | gzip -1 | base64"
        data = gzip.decompress(
            base64.b64decode(self._plane.kubectl("exec", self.name, "--", "sh", "-c", read))
        )
        records = (data[at : at + RECORD_BYTES] for at in range(0, count * RECORD_BYTES, RECORD_BYTES))
        wrong = [n for n, record in enumerate(records) if record != b"%07d\n" % n * (RECORD_BYTES // 8)]
        assert not wrong
