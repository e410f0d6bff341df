"""Thin classes, and the pools that the driver makes and grows for them."""
