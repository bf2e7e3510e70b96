"""Speed and memory benchmarks. docs/performance.md has the commands and the method."""
