"""`radixlib serve`: the router as an HTTP server in front of inference engines. Needs the `serve` extra."""

from radixlib._extras import needs_extra

with needs_extra("serve"):
    from radixlib.serve._command import main

__all__ = ["main"]
