"""One package for each family of algorithms. See `shampoo_ref.conformance.family`."""
