"""Trains nnet3c/demo_model on synthetic speech. See docs/demo.md."""
