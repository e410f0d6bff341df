"""`headroom scheduler`: the extender that kube-scheduler asks."""
