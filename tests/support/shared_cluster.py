"""Provides one Ray cluster for all the tests of a pytest process."""

import pytest

from tests.support.clusters import Cluster


@pytest.fixture(scope="session")
def cluster():
    """Has two worker nodes of different classes: one thread of this CPU, and the interpreter."""
    cluster = Cluster()
    try:
        cluster.add_node("cpu-node", FARM_HARDWARE="cpu")
        cluster.add_node("interpreter-node", FARM_HARDWARE="interpreter")
        yield cluster
    finally:
        cluster.close()
