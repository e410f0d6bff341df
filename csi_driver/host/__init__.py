"""Running programs, filesystems, mounts and block devices."""
