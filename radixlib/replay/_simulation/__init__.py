"""The parts of a simulated fleet: its clock, its clients, its proxies and its engines."""
