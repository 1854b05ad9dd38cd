"""Every kind of implementation that can be checked, behind the `Port` interface."""
