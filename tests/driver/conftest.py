"""Gives the driver's tests the `simulation` fixture."""

from tests.support.simulation import simulation  # noqa: F401
