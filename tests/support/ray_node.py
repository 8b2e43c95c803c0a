"""Runs a Ray worker node as `ray.cluster_utils` does, since `ray start` adds none to a cluster on loopback."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    address, cpus, gpus = sys.argv[1:]
    any_ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
    resources = {"num_cpus": int(cpus), "num_gpus": int(gpus) if gpus else None, "object_store_memory": 128 << 20}
    node = Node(RayParams(gcs_address=address, **resources, **any_ports, include_log_monitor=False))
    print("Ray runtime started")
    signal.pause()
