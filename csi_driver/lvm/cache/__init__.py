"""A group's last report, and the check against the disks that keeps it fresh."""
