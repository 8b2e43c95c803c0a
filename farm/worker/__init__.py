"""Searches, builds, checks and times candidates on one machine, without Ray.

`node.WorkerNode` is the entry point. It runs all tuner code and user code in child processes that it can kill.
"""
