"""The specification in mpmath, and in float64 for large cases. Nothing here uses the core."""
