"""Provides one Ray cluster for the tests of a file. It ends with them, since even an idle one takes CPU time."""

import pytest

from tests.support.clusters import Cluster


@pytest.fixture(scope="module")
def cluster(request):
    """Has two worker nodes of different classes: one thread of this CPU, and the interpreter.

    A file that submits jobs sets `SUBMITS_JOBS`, for the dashboard's dozen processes.
    """
    cluster = Cluster(dashboard=getattr(request.module, "SUBMITS_JOBS", False))
    try:
        cluster.add_node("cpu-node", FARM_HARDWARE="cpu")
        cluster.add_node("interpreter-node", FARM_HARDWARE="interpreter")
        yield cluster
    finally:
        cluster.close()
