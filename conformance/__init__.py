"""The conformance suite: the oracle, its vectors, and the checks that run them."""
