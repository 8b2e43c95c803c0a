"""Stores records in SQLite or PostgreSQL, and finds each task's winner among them."""
