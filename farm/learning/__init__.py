"""Learns, from the records, which config suits a shape that nobody tuned."""
