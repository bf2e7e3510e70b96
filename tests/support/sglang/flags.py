"""Launch flags that the tests and the benchmark share."""

CPU_FLAGS = (
    "--device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none --dtype float32 "
    "--mem-fraction-static 0.8"  # which SGLang would derive from the size of the memory, as if it were a GPU's
)
RADIXLIB = "--radix-cache-backend radixlib"
ADAPTIVE = f"{RADIXLIB} --radix-eviction-policy adaptive"
HOST_TIER = (
    "--enable-hierarchical-cache --hicache-ratio 2 --hicache-io-backend direct --hicache-mem-layout page_first_direct"
)
# One of the settings that radixlib's backend leaves to the advisor. Without sessions it changes nothing else.
ADVISOR = f"{RADIXLIB} --enable-streaming-session"
