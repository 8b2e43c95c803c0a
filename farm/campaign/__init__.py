"""The campaign file: its schema, and the work that it asks for."""
