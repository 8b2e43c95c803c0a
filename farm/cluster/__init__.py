"""The driver, its queues and the workers: all that knows Ray."""
