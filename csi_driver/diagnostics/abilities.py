"""What this node's kernel and tools can do. Nothing here touches a disk."""

import shutil
from dataclasses import dataclass

from csi_driver.host import kernel
from csi_driver.lvm import settings


@dataclass(frozen=True)
class Needs:
    modules: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    # What LVM must have been built with.
    segment_types: tuple[str, ...] = ()


_MOUNTING = ("dmsetup", "mount", "umount", "wipefs")
LAYOUTS = {
    "linear": Needs(("dm-mod",)),
    "striped": Needs(("dm-mod",)),
    "raid1": Needs(("dm-raid", "raid1"), (), ("raid1",)),
    "raid10": Needs(("dm-raid", "raid10"), (), ("raid10",)),
    "raid5": Needs(("dm-raid", "raid456"), (), ("raid5",)),
    "raid6": Needs(("dm-raid", "raid456"), (), ("raid6",)),
    "thin": Needs(("dm-thin-pool",), ("thin_check",), ("thin-pool",)),
}
FEATURES = {
    "total-capacity": Needs(),
    "hints": Needs(),
    "info-file": Needs(("dm-mod",), _MOUNTING),
    "block": Needs(("dm-mod",), _MOUNTING),
    "ext4": Needs(("dm-mod", "ext4"), (*_MOUNTING, "blkid", "mkfs.ext4")),
    "xfs": Needs(("dm-mod", "xfs"), (*_MOUNTING, "blkid", "mkfs.xfs", "xfs_growfs")),
    "btrfs": Needs(("dm-mod", "btrfs"), (*_MOUNTING, "blkid", "mkfs.btrfs", "btrfs")),
    "expansion": Needs(("dm-mod",), _MOUNTING),
    "thick-copies": Needs(("dm-snapshot",), ("dmsetup",), ("snapshot",)),
    "encryption": Needs(("dm-crypt",), (*_MOUNTING, "cryptsetup", "blkdiscard")),
    "thin-copies": LAYOUTS["thin"],
}


class Abilities:
    """As of now. Each module is looked for once."""

    def __init__(self) -> None:
        self._settings = settings.current()
        self._modules: dict[str, bool] = {}

    def layout_lacks(self, kind: str) -> list[str]:
        # With activation off LVM still makes and removes these, though nothing can use them.
        needs = LAYOUTS[kind]
        return [] if not self._settings.activation and needs == LAYOUTS["linear"] else self.lacks(needs)

    def lacks(self, needs: Needs) -> list[str]:
        if needs.modules and not self._settings.activation:
            return ["global/activation=1 in lvm.conf"]
        for module in set(needs.modules) - set(self._modules):
            self._modules[module] = kernel.has(module)
        return [
            *(f"the kernel module {module}" for module in needs.modules if not self._modules[module]),
            *(f"the program {program}" for program in needs.programs if not shutil.which(program)),
            *(f"LVM's support for {it}" for it in needs.segment_types if it not in settings.segment_types()),
        ]

    def layouts(self) -> list[str]:
        return [kind for kind in LAYOUTS if not self.layout_lacks(kind)]

    def features(self) -> list[str]:
        return [name for name, needs in FEATURES.items() if not self.lacks(needs)]
