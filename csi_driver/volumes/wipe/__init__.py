"""Erasing what deleted volumes held."""
