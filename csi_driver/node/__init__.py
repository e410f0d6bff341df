"""The groups of this node as they were last read, and the locks on them."""
