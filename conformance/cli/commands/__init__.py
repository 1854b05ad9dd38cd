"""One module for each subcommand, with `configure(parser)` and `run(arguments) -> exit status`.

A module's docstring is its help. It imports its heavy dependencies inside `run`.
"""
