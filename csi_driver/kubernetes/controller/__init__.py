"""`headroom controller`: sends copies and snapshots to the node that has their data."""
