"""The CSI protocol with `total_capacity`, and its generated stubs."""
