"""What runs only in Kubernetes: each node's reporter, the scheduler extender, and the controller."""
