"""What happens to a group's disks, and to the arrays on them."""
