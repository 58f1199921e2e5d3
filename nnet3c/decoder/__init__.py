"""The beam search through a decoding graph."""
