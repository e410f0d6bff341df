"""The lab: a throwaway kernel with one blank disk, and the tests that need real LVM."""
