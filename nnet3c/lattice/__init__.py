"""Word lattices: determinisation, alignment, best paths and confidences."""
