"""A check's results, for a terminal and as a page."""
