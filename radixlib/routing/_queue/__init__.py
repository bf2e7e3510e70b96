"""The parts of `RouteQueue`: its lines, what it learns of conversations, and the test for sending a request."""
