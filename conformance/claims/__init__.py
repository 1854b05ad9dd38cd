"""The papers' claims as experiments. Each module's `run(quick, track)` returns a `Finding`."""
