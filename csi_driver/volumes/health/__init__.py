"""Conditions, worked out from what the kernel says now."""
