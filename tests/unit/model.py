"""A volume group in memory, which applies what the capacity model decides and checks that it may."""

import functools

import msgspec

from csi_driver.capacity.choice import ANYWHERE
from csi_driver.capacity.extents import Held, Pool, Run
from csi_driver.capacity.headers import header_bytes
from csi_driver.capacity.layouts import layout_of
from csi_driver.capacity.sharing import share_out
from csi_driver.capacity.thick import ThickLedger
from csi_driver.classes.capacity import capacity_of
from csi_driver.config import StorageClass
from csi_driver.metadata import group_tags
from csi_driver.units import parse_amount
from tests.pools import EXTENT
from tests.unit import groups


def storage_class(layout, **settings):
    fields = {"volumeGroup": "vg", "layout": layout, **settings}
    return msgspec.convert(fields, StorageClass, dec_hook=lambda _, value: parse_amount(value))


def ledger_of(settings, sizes, extent_bytes=EXTENT):
    """The ledger of empty disks of these many extents."""
    free = tuple(Run(f"d{index:03}", 0, size) for index, size in enumerate(sizes))
    pool = Pool(extent_bytes, tuple(run.disk for run in free), free)
    return ThickLedger(settings, pool, share_out(pool, layout_of(settings.layout), None).shares)


def header_of(settings):
    return header_bytes(layout_of(settings.layout).data_legs * EXTENT) if settings.encrypted else 0


def extents_of(runs):
    return [(run.disk, extent) for run in runs for extent in range(run.start, run.end)]


@functools.cache
def _name_and_tags(kind, number, class_name, layout, header=0):
    serves = groups.id_of("vol", 0) if kind == "tmp" else ""
    lv = groups.ours(
        groups.record(kind, number, class_name=class_name, layout=layout, serves=serves, header_bytes=header)
    )
    return lv.name, lv.tags


@functools.lru_cache(maxsize=4)
def _inventory(classes, volumes, lent, disks, free, tags):
    """What the driver would read from such a group."""
    layouts = {name: layout_of(settings.layout).name for name, settings in classes}
    headers = {name: header_of(settings) for name, settings in classes}
    lvs = [
        groups.logical_volume(
            *_name_and_tags("vol", number, of, layouts[of], headers[of]),
            volume.size_bytes + headers[of],
            volume.legs,
        )
        for number, (of, volume) in enumerate(volumes)
    ]
    for number, (of, run) in enumerate(lent):
        lvs.append(groups.logical_volume(*_name_and_tags("tmp", number, of, "linear"), legs=((run,),)))
    return groups.inventory_of(lvs, disks, [Run(disk, extent, 1) for disk, extent in free], tags)


class Group:
    def __init__(self, sizes, classes):
        self.classes = classes
        self.disks = []
        self.sizes = []
        self.free = set()
        self.volumes = {name: [] for name in classes}
        # Pairs of a class and a run.
        self.lent = []
        # All that lasts over a restart, beside the volumes.
        self.recorded = {}
        for size in sizes:
            self.add_disk(size)

    def add_disk(self, size):
        self.disks.append(f"d{len(self.disks):03}")
        self.sizes.append(size)
        self.give_back([Run(self.disks[-1], 0, size)])

    def take(self, runs):
        for extent in extents_of(runs):
            self.free.remove(extent)

    def give_back(self, runs):
        self.free.update(extents_of(runs))

    def capacity(self, name):
        volumes = tuple((of, volume) for of, each in self.volumes.items() for volume in each)
        disks = tuple(self.disks), frozenset(self.free), frozenset(self.recorded.values())
        inventory = _inventory(tuple(self.classes.items()), volumes, tuple(self.lent), *disks)
        capacity = capacity_of(inventory, self.classes, name)
        if capacity.unrecorded:
            self.recorded[name] = group_tags.sharing_tag(name, capacity.unrecorded)
        return capacity

    def ledger(self, name):
        return self.capacity(name).ledger

    def figures(self, name):
        return self.capacity(name).figures

    def create(self, name, size, choice=ANYWHERE):
        ledger = self.ledger(name)
        assert size <= ledger.figures.available
        with_header = size + header_of(self.classes[name])
        placement = ledger.place(with_header, choice)
        assert choice.barred.isdisjoint(run.disk for leg in placement.legs for run in leg)
        self._check(ledger, placement, with_header)
        for metadata, data in zip(placement.metadata, placement.data, strict=True):
            assert len(extents_of(metadata)) == ledger.layout.metadata_extents
            assert all(run.disk == data[0].disk for run in metadata)
        self.volumes[name].append(Held(size, placement.legs))

    def grow(self, name, index, more):
        ledger, volume = self.ledger(name), self.volumes[name][index]
        placement = ledger.extend(volume, more)
        self._check(ledger, placement, more)
        legs = tuple(old + new for old, new in zip(volume.legs, placement.legs, strict=True))
        self.volumes[name][index] = Held(volume.size_bytes + more, legs)

    def lend(self, name, extents):
        runs = self.ledger(name).lend(extents)
        self.take(runs)
        self.lent += [(name, run) for run in runs]
        return len(extents_of(runs))

    def end_copies(self):
        self.give_back(run for _, run in self.lent)
        self.lent = []

    def delete(self, name, index):
        self.give_back(self.volumes[name].pop(index).runs)

    def _check(self, ledger, placement, size):
        assert len(placement.data) == ledger.layout.legs
        for leg, runs in enumerate(placement.data):
            assert len(extents_of(runs)) * ledger.step == size
            assert extents_of(step[leg] for step in placement.steps()) == extents_of(runs)
        assert all(len({run.length for run in step}) == 1 for step in placement.steps())
        self.take(run for leg in placement.legs for run in leg)
