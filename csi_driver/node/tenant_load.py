"""How busy tenants keep each of a group's disks, from 0 to 1. Their volumes' own counts tell."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterable

from csi_driver.host import mapper, targets, traffic
from csi_driver.host.traffic import Traffic
from csi_driver.lvm import device_name
from csi_driver.metadata import Kind, State
from csi_driver.node.inventory import Inventory, lasting

# A disk counts as fully in use at either of these: requests a second, or the part of the time that they wait.
BUSY_REQUESTS = 100
BUSY_WAITING = 0.5
LOOK_SECONDS = 0.1
# With many volumes a look takes long. Looks then come so seldom that they take this part of the time.
LOOKING_PART = 0.02
# A tenant's brief pause does not make it idle.
FADE_SECONDS = 0.5


class TenantLoad:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[int, Traffic] = {}
        self._loads: dict[str, float] = {}
        self._looked_at = self._next_at = -math.inf

    def on(self, inventory: Inventory, disks: Iterable[str]) -> float:
        """The load of the busiest of these disks."""
        with self._lock:
            if time.monotonic() >= self._next_at:
                self._look(inventory)
            return max((self._loads.get(disk, 0.0) for disk in disks), default=0.0)

    def _look(self, inventory: Inventory) -> None:
        began, now, numbers = time.thread_time(), time.monotonic(), mapper.numbers()
        users = {numbers[name]: disks for name, disks in _tenants(inventory).items() if name in numbers}
        counts, seconds = traffic.of(users.keys()), now - self._looked_at
        loads: Counter[str] = Counter()
        for number in counts.keys() & self._counts.keys():
            new, old = counts[number], self._counts[number]
            if (requests := new.requests - old.requests) > 0:
                load = max(requests / BUSY_REQUESTS, (new.seconds - old.seconds) / BUSY_WAITING) / seconds
                loads.update(dict.fromkeys(users[number], load))
        loads.update(dict.fromkeys(_being_rebuilt(inventory), 1))
        kept = math.exp(-seconds / FADE_SECONDS)
        self._loads = {
            disk: min(1.0, kept * self._loads.get(disk, 0) + (1 - kept) * loads[disk])
            for disk in inventory.vg.disks
        }
        self._counts, self._looked_at = counts, now
        self._next_at = now + max(LOOK_SECONDS, (time.thread_time() - began) / LOOKING_PART)


@lasting
def _tenants(inventory: Inventory) -> dict[str, frozenset[str]]:
    """By device, the disks under each volume that the driver itself neither reads nor writes."""
    ready = (each.lv for each in inventory.where(State.READY) if each.record.kind is Kind.VOLUME)
    foreign = (lv for lv in inventory.foreign() if not lv.is_thin_pool)
    return {lv.device_name: inventory.vg.disks_under(lv) for lv in (*ready, *foreign)}


def _being_rebuilt(inventory: Inventory) -> set[str]:
    """A rebuild comes before all other background work, so it counts as a tenant."""
    vg, names = inventory.vg, inventory.tags.rebuilding
    parts = (part for lv in vg.volumes.values() for part in lv.parts if part.name in names) if names else ()
    arrays = ((part, targets.raid(device_name(vg.name, part.name))) for part in parts)
    return {disk for part, array in arrays if array and array.action == "recover" for disk in part.disks}
