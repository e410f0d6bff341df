"""The thin pools that are made of a class's share."""

from collections.abc import Mapping

from csi_driver.capacity.extents import Run
from csi_driver.config import StorageClass, Thin
from csi_driver.lvm.model import VolumeGroup


def runs_held(vg: VolumeGroup, classes: Mapping[str, StorageClass]) -> dict[str, tuple[Run, ...]]:
    """By class, the extents that count against its share, and so are not foreign to its neighbours."""
    return {
        name: pool.inner_runs
        for name, settings in classes.items()
        if settings.share
        and isinstance(settings.layout, Thin)
        and (pool := vg.volumes.get(settings.layout.pool))
        and pool.is_thin_pool
    }
