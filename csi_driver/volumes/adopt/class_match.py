"""Which class a logical volume that someone else made could belong to."""

from csi_driver.capacity.layouts import layout_of
from csi_driver.classes.backends import backend_of
from csi_driver.config import StorageClass
from csi_driver.errors import InvalidRequest, NotFound, WrongState
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.node.group import Group


def class_for(group: Group, vg: VolumeGroup, lv: LogicalVolume, wanted: str | None) -> str:
    if wanted is not None and wanted not in group.classes:
        raise NotFound(f"group {group.name} has no class {wanted!r}, only {', '.join(group.classes)}")
    reasons = {
        name: _mismatch(vg, lv, group.classes[name]) for name in ([wanted] if wanted else group.classes)
    }
    fitting = [name for name, reason in reasons.items() if reason is None]
    if not fitting:
        why = "; ".join(f"not class {name}, as {reason}" for name, reason in reasons.items())
        raise WrongState(f"{lv.full_name} matches no class: {why}")
    if len(fitting) > 1:
        raise InvalidRequest(f"{lv.full_name} matches the classes {', '.join(fitting)}: choose with --class")
    return fitting[0]


def _mismatch(vg: VolumeGroup, lv: LogicalVolume, settings: StorageClass) -> str | None:
    layout = layout_of(settings.layout)
    if settings.encrypted:
        return "that class is encrypted, and an adopted volume is not"
    # raid5 and raid6 come in kinds, such as raid5_ls, which differ only in where the parity lies.
    if lv.segment_type.partition("_")[0] != layout.kind:
        return f"it is {lv.segment_type}, and the class is {layout.kind}"
    return backend_of(settings).mismatch(vg, lv, settings)
