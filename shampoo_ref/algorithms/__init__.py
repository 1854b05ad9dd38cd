"""What is computed. A porter starts at shampoo.py."""
