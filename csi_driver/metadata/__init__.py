"""What is stored in LVM's names and tags. docs/internals/format.md describes it."""
