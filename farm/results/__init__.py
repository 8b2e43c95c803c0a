"""Implements the commands that work on results: merge, show, diff, revoke, pull, verify and build."""
