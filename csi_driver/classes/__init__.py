"""A class's capacity, and what thick and thin classes each do in their own way."""
