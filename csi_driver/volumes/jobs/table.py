"""The kinds of background job."""

from csi_driver.volumes.jobs import copying, temporary_snapshots, trimming, wiping
from csi_driver.volumes.jobs.kinds import JobKind

JOBS = (
    JobKind("copy", copying.due, copying.run),
    JobKind("clean-up", temporary_snapshots.abandoned, wiping.run),
    JobKind("wipe", wiping.due, wiping.run),
    JobKind("trim", trimming.due, trimming.run),
)
