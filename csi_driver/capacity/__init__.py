"""Layouts, figures and placement. Pure: no I/O, and frozen values in and out."""

from csi_driver.capacity.extents import Leg, Run, merged, per_disk, within, without
from csi_driver.capacity.figures import Figures, SizeRange
from csi_driver.capacity.hints import NO_HINTS, Hints
from csi_driver.capacity.layouts import Layout, layout_of
from csi_driver.capacity.placement import Placement

__all__ = [
    "NO_HINTS",
    "Figures",
    "Hints",
    "Layout",
    "Leg",
    "Placement",
    "Run",
    "SizeRange",
    "layout_of",
    "merged",
    "per_disk",
    "within",
    "without",
]
