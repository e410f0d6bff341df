"""Tests that run outside the lab: they boot it themselves, or build the package."""
