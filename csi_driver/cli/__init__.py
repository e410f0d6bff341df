"""The `headroom` command. It wires the parts together."""
