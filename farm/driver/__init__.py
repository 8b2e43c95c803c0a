"""Schedules a campaign's tasks on the workers. It runs no user code, and imports no Ray."""
