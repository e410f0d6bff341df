"""The kinds of background job."""

from csi_driver.volumes.jobs import (
    autoactivation,
    copying,
    cut_repairs,
    disk_work,
    pacing,
    scrubbing,
    temporary_snapshots,
    trimming,
    wiping,
)
from csi_driver.volumes.jobs.kinds import JobKind

JOBS = (
    JobKind("copy", copying.due, copying.run),
    JobKind("clean-up", temporary_snapshots.abandoned, wiping.run),
    JobKind("wipe", wiping.due, wiping.run),
    JobKind("trim", trimming.due, trimming.run),
    JobKind("work", disk_work.due, disk_work.run),
    JobKind("scrub", scrubbing.due, scrubbing.run),
    JobKind("pacing", pacing.due, pacing.run),
    JobKind("end", cut_repairs.due, cut_repairs.run),
    JobKind("change", autoactivation.due, autoactivation.run),
)
