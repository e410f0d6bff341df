"""The commands that replace, drain, forget and take back disks, and `scrub`."""
