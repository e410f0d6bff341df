"""The conditions of disks, pools and filesystems, each with its advice."""
