"""What a manager adds to a cache: its open leases, their slots, and making room for them."""
