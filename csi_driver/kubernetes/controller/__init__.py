"""`headroom controller`: sends copies and snapshots to the node that has their data, and keeps
PersistentVolumes in step with where their volumes are."""
