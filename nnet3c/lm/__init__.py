"""Language models that the search composes with the graph."""
