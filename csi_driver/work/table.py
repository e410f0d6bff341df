"""The kinds of background job."""

from csi_driver.disks import autoactivation, sync_rates
from csi_driver.disks.replace import cut_repairs, replace_job
from csi_driver.disks.scrub import scrub_job
from csi_driver.engine.step import JobKind
from csi_driver.volumes import trim
from csi_driver.volumes.copy import copy_job, temporary_snapshots
from csi_driver.volumes.wipe import wipe_job

JOBS = (
    JobKind("copy", copy_job.due, copy_job.run),
    JobKind("clean-up", temporary_snapshots.abandoned, wipe_job.run),
    JobKind("wipe", wipe_job.due, wipe_job.run),
    JobKind("trim", trim.due, trim.run),
    JobKind("work", replace_job.due, replace_job.run),
    JobKind("scrub", scrub_job.due, scrub_job.run),
    JobKind("pacing", sync_rates.due, sync_rates.run),
    JobKind("end", cut_repairs.due, cut_repairs.run),
    JobKind("change", autoactivation.due, autoactivation.run),
)
