"""What is kept for the work on disks: its orders, the results of scrubs, its pace, and who may do it."""
