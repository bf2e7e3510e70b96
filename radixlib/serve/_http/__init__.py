"""Bytes to and from clients and workers. Only this folder imports an HTTP library."""
