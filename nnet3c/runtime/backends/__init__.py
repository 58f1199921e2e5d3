"""The back ends, which implement only the primitives."""
