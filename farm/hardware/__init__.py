"""Hardware classes, and probing for them."""
