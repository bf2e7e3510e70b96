"""The compiled router: its workers and pools, and the path of a request through them."""
