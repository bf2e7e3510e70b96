"""Optional links to what people run: KV events over ZeroMQ, and Ray Serve. Each module names the extra it needs."""
