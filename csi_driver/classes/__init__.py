"""A class's capacity, and what thick and thin classes each do in their own way."""

from csi_driver.classes.backend import ClassCapacity
from csi_driver.classes.backends import backend_of, backend_under
from csi_driver.classes.capacity import capacity_in, capacity_of, rivals_of

__all__ = ["ClassCapacity", "backend_of", "backend_under", "capacity_in", "capacity_of", "rivals_of"]
