"""`python -m shampoo_ref.conformance`: the command, in a checkout that is not installed."""

from shampoo_ref.conformance.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
