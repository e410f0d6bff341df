"""The time between a new volume's first command and its being whole."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from csi_driver.engine.runner import reconcile
from csi_driver.errors import HeadroomError, ProgramFailed
from csi_driver.node.group import Group
from csi_driver.node.node import Node

log = logging.getLogger(__name__)


@contextmanager
def under_construction(node: Node, group: Group, id_: str) -> Iterator[None]:
    """Keep the reconciler from removing a volume while it is built. If that fails, remove it at once."""
    try:
        with node.operations.building.hold(id_):
            yield
    except HeadroomError as failure:
        if isinstance(failure, ProgramFailed) or (group.cache.last and id_ in group.cache.last.volumes):
            try:
                with group.lock.held():
                    reconcile(node, group)
            except HeadroomError as error:
                log.warning("%s is half built, and will be removed later: %s", id_, error)
        raise
