"""Batch processing of corpora: inputs, parallel workers, outputs and resumption."""
