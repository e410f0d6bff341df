"""Making and extending groups from blank disks."""
