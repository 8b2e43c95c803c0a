"""The built-in operators of `op:` entries."""
