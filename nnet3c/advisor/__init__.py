"""Chunk size recommendations and per-layer profiles, from timings on the host."""
