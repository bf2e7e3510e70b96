"""Simulated fleets: how well they decide, and how close the simulator comes to its peers."""
