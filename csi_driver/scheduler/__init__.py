"""The Kubernetes scheduler extender, its ledger, and the report that each node sends it."""
