"""Figures, listings, conditions, `check` and metrics. They read, and change nothing."""
