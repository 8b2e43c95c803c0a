"""Reads and validates a campaign file, and lists the work that it asks for."""
