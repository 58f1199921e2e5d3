"""Feature extraction: converts audio samples to a network's input frames and i-vectors."""
