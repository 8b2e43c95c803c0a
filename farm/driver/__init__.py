"""Schedules a campaign's tasks on the workers. It runs no user code."""
