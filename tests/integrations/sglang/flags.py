"""Launch flags that the tests and the benchmark share."""

CPU_FLAGS = (
    "--device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none --dtype float32"
)
RADIXLIB = "--radix-cache-backend radixlib"
ADAPTIVE = f"{RADIXLIB} --radix-eviction-policy adaptive"
