"""Real Kubernetes programs around real drivers, in namespaces of their own: see docs/testing.md."""
