"""The import that a group has under way. It is kept in a file, as the group itself may not be here yet."""

import msgspec

from csi_driver.errors import WrongState
from csi_driver.host import files, state


class ImportOrder(msgspec.Struct, frozen=True, kw_only=True):
    # The path that each disk was named by, by its UUID.
    disks: dict[str, str]
    # The owner that their group had, by its UUID. A rename that was cut off has left two.
    sources: dict[str, str]
    # What this node is called.
    node: str
    # The name and the UUID that the group is given: for good, or until it is merged.
    name: str
    uuid: str
    # The UUID of the group that it is merged into. Empty if this node has none.
    into: str = ""
    # When no node answered for the disks, in seconds since 1970.
    asked: float = 0
    # For a command that follows the work from another process.
    remaining_bytes: int = 0
    trouble: str = ""

    @property
    def former_node(self) -> str:
        """Empty if the group had no owner."""
        return next((owner for owner in self.sources.values() if owner != self.node), self.node)


def read(group: str) -> ImportOrder | None:
    return state.recall(_file(group), ImportOrder)


def write(group: str, order: ImportOrder) -> None:
    path = state.directory() / _file(group)
    try:
        files.replace_durably(path, msgspec.json.encode(order))
    except OSError as error:
        raise WrongState(f"the import cannot be recorded in {path}: {error.strerror}") from error


def remove(group: str) -> None:
    state.forget(_file(group))


def _file(group: str) -> str:
    return f"imports/{group}.json"
