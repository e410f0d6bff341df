"""Making and extending groups from blank disks. Only `taking` writes."""
