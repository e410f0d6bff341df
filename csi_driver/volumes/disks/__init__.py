"""Blank disks, and orders for a group's disks. Only `taking` and `ordering` write."""
