"""Thick and thin classes behind one interface, and how much room a class has."""
