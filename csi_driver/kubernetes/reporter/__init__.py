"""In the driver's process: reporting the node's capacity in a Lease, and the fate of its disks in events."""
