"""What was measured, or assumed, of the hardware. Nothing here changes a result."""
