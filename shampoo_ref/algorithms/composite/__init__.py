"""Full-matrix AdaGrad's penalties and constraints. docs/composite.md specifies them."""
