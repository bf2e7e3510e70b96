"""The cache and the router at scale, on threads and over a long run."""
