"""Searches, builds, checks and times candidates on one machine. It knows no Ray."""
