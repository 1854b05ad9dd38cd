"""The specification's equations in mpmath, at 50 digits. Nothing here uses the core."""
