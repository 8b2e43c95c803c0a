"""Arguments and output only."""
