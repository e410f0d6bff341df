"""The CSI services of `headroom controller`, which send each call to the node that it concerns."""
