"""`radixlib serve` on loopback, beside the real gateways and under a soak."""
