"""A request from its arrival to its answer. Start with `handler`."""
