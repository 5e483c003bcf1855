"""The GPU workloads. docs/performance.md describes them."""
