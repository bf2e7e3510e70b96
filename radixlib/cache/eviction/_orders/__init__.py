"""The compiled orders in which the policies keep a cache's leaves."""
