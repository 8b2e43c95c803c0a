"""Holds the tuners, one in each folder, and the protocol that they implement."""
