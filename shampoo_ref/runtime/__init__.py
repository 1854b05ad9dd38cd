"""How a method runs on a model. There are no equations here. Start at run_step.py."""
