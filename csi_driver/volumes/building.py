"""The time between a new volume's first command and its being whole."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from csi_driver.engine import Context, Runner, Step
from csi_driver.errors import HeadroomError, ProgramFailed
from csi_driver.node import Group, Inventory, Volume

log = logging.getLogger(__name__)


@contextmanager
def under_construction(runner: Runner, group: Group, id_: str) -> Iterator[None]:
    """Keep a volume from being removed while it is built. If that fails, remove it at once."""
    try:
        with runner.node.operations.building.hold(id_):
            yield
    except HeadroomError as failure:
        if isinstance(failure, ProgramFailed) or (group.cache.last and id_ in group.cache.last.volumes):
            try:
                with group.lock.held():
                    runner.settle(group)
            except HeadroomError as error:
                log.warning("%s is half built, and will be removed later: %s", id_, error)
        raise


@dataclass(frozen=True)
class RemoveHalfBuilt(Step):
    volume: Volume

    def describe(self, inventory: Inventory) -> str:
        return f"remove {self.volume.lv.full_name}"

    def run(self, context: Context) -> None:
        log.info("removing %s, which was left half built", self.volume.lv.full_name)
        context.writer.remove(self.volume)
