"""What is on the disks: IDs, tags, the table of states, and how a group is read, locked and written."""
