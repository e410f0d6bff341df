"""Comparing the legs of RAID volumes and pools."""
