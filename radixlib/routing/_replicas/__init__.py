"""Routers that share a fleet: the updates that they trade, and what a peer's routes do to a router."""
