"""From a family's cases to vectors, with the oracle's values and tolerances."""
