"""The recognizer's speed and memory, against their targets."""
