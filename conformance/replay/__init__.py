"""Compare a user's recorded run with the reference."""
