"""Kubernetes' external storage suite, on the whole node."""
