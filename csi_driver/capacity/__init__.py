"""Layouts, figures and placement. Pure: no I/O, and frozen values in and out."""
