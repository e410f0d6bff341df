"""Creating, snapshotting, growing, deleting and adopting volumes."""
