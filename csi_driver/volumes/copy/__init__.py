"""Filling snapshots, clones and restored volumes."""
