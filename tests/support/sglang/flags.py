"""Launch flags that the tests and the benchmark share."""

CPU_FLAGS = (
    "--device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none --dtype float32 "
    "--mem-fraction-static 0.8"  # which SGLang would derive from the size of the memory, as if it were a GPU's
)
RADIXLIB = "--radix-cache-backend radixlib"
ADAPTIVE = f"{RADIXLIB} --radix-eviction-policy adaptive"
