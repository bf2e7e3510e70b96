"""What the benchmarks share: clocks, workloads, tables, and rows that set two sides against each other."""
