"""A class's figures, as GetCapacity gives them."""

from csi_driver.capacity.figures import Figures
from csi_driver.capacity.hints import NO_HINTS, Hints
from csi_driver.errors import HeadroomError
from csi_driver.volumes.backends import placing
from csi_driver.volumes.backends.space import figures_in
from csi_driver.volumes.reconcile.reading import read_reconciled
from csi_driver.volumes.state.store import Store


def figures_of(store: Store, name: str, hints: Hints = NO_HINTS) -> Figures:
    """Fresh figures. Trouble is given as nothing available: on an error, callers keep their last answer."""
    settings = store.config.classes.get(name)
    if settings is None:
        return Figures()
    group = store.groups[settings.volume_group]
    try:
        inventory = read_reconciled(store, group)
    except HeadroomError as error:
        return group.figure_log.note(name, group.figure_log.last(name).blocked(str(error)))
    here = figures_in(group, inventory, name, hints)
    return here.blocked(reason) if hints and (reason := placing.unmet(store, hints)) else here
