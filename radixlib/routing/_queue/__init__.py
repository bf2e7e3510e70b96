"""What `RouteQueue` knows of conversations, and when it lets a new one start."""
