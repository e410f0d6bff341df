"""Replacing, draining, forgetting and rejoining a disk."""
