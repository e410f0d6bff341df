"""Giving a volume to a workload: staging, publishing, and the devices above the volume."""
