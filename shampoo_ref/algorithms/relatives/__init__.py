"""Shampoo's relatives, written through the stage interface alone. See docs/relatives.md."""
