"""A class's figures, as GetCapacity gives them."""

from csi_driver.capacity.figures import Figures
from csi_driver.capacity.hints import NO_HINTS, Hints
from csi_driver.classes import hint_rules
from csi_driver.classes.space import figures_in
from csi_driver.errors import HeadroomError
from csi_driver.node.node import Node
from csi_driver.work.activity import read_reconciled


def figures_of(node: Node, name: str, hints: Hints = NO_HINTS) -> Figures:
    """Fresh figures. Trouble is given as nothing available: on an error, callers keep their last answer."""
    settings = node.config.classes.get(name)
    if settings is None:
        return Figures()
    group = node.groups[settings.volume_group]
    try:
        inventory = read_reconciled(node, group)
    except HeadroomError as error:
        return group.figure_log.note(name, group.figure_log.last(name).blocked(str(error)))
    here = figures_in(group, inventory, name, hints)
    return here.blocked(reason) if hints and (reason := hint_rules.unmet(node, hints)) else here
