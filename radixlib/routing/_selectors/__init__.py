"""The compiled parts of the routing policies."""
