"""The core in the conventions of NumPy, CuPy, Torch and JAX. Adapters hold no maths."""
