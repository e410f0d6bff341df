"""The only code that talks to LVM. It knows nothing of CSI, or of what our tags mean."""
