"""In the driver's process: reporting the node's capacity in a Lease."""
