"""Peers, workloads and references that the tests, benchmarks and recipe share."""
