"""Speed and memory benchmarks. docs/results.md has the commands and the method."""
