"""Steps, and what runs them. It knows no feature."""

from csi_driver.engine.periodic import Periodic, Sleep
from csi_driver.engine.runner import Runner, carry_out
from csi_driver.engine.step import Activity, Context, Job, Rest, Situation, Step, ready_among
from csi_driver.engine.writer import Changes, Legs, MustStay, Site, Stale, Writer

__all__ = [
    "Activity",
    "Changes",
    "Context",
    "Job",
    "Legs",
    "MustStay",
    "Periodic",
    "Rest",
    "Runner",
    "Site",
    "Situation",
    "Sleep",
    "Stale",
    "Step",
    "Writer",
    "carry_out",
    "ready_among",
]
