"""What no eviction policy, and no fleet, can beat."""
