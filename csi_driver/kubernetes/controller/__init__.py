"""`headroom controller`: finds the node of each call, admits pods' claims, sends copies to the node that has
their data, and keeps PersistentVolumes in step with where their volumes are."""
