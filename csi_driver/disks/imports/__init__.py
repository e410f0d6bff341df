"""`headroom import`: making another node's group this node's."""
