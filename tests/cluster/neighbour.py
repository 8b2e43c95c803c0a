"""Runs another Ray job, which does what each line of its input says and answers with a line of JSON."""

import json
import subprocess
import sys


class Neighbour:
    """Controls that job. Its `hold` and `release` act on the node whose label `name` is "shared"."""

    def __init__(self, cluster):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, __file__, cluster.address], env=cluster.environment, **pipes)

    def __call__(self, *command):
        print(json.dumps(command), file=self._process.stdin, flush=True)
        return json.loads(next(line for line in self._process.stdout if line.startswith("=")).removeprefix("="))

    def close(self):
        self._process.kill()
        self._process.wait()


def main():
    import time

    import ray

    @ray.remote
    class Holder:
        def describe(self):
            return {"gpus": ray.get_runtime_context().get_accelerator_ids()["GPU"], "since": time.time()}

    ray.init(address=sys.argv[1], log_to_driver=False)
    holders = {}

    def hold(name, cpus, gpus):
        """Waits until Ray has given it the resources."""
        holders[name] = Holder.options(num_cpus=cpus, num_gpus=gpus, label_selector={"name": "shared"}).remote()
        return ray.get(holders[name].describe.remote())

    def release(name):
        now = time.time()
        ray.kill(holders.pop(name))
        return now

    def nodes():
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    commands = {"hold": hold, "release": release, "nodes": nodes, "free": ray.available_resources}
    for name, *arguments in map(json.loads, sys.stdin):
        print("=" + json.dumps(commands[name](*arguments)), flush=True)


if __name__ == "__main__":
    main()
