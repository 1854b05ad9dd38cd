"""Tests. Helpers that several of them share import as `tests.<module>`."""
