"""Taking an existing logical volume into a class, and giving it back."""
