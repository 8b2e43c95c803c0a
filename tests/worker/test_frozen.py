"""Tests that a child which something else has stopped holds up no call."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from farm.hardware.cpu import cpu_class
from farm.hardware.slots import take_inventory
from farm.tuners.protocol import Site
from farm.tuners.registry import tuner_named
from farm.worker import processes
from farm.worker.calls import ChildError
from farm.worker.child import ChildHandler
from tests.worker.test_core_pool import toy_tuner  # noqa: F401

# It adopts orphans, as a container's first process does. Linux then wakes no stopped process whose parent has died.
ADOPTER = """
import ctypes, os, pathlib, signal, sys
import psutil
from farm.worker.processes import _ForkServerProcess
from farm.worker.fork_server import ForkServer
from farm.hardware.classes import INTERPRETER

ctypes.CDLL(None).prctl(36, 1)
if not (worker := os.fork()):
    server = _ForkServerProcess(dict(os.environ), pathlib.Path(), pathlib.Path("log"))
    server.call(ForkServer.preload, "toy", INTERPRETER)
    os.kill(server.pid, signal.SIGSTOP)
    os.waitpid(server.pid, os.WUNTRACED)
    os.kill(os.getpid(), signal.SIGKILL)
os.waitpid(worker, 0)
for orphan in psutil.wait_procs(psutil.Process().children(), timeout=20)[1]:
    orphan.kill()
    sys.exit("the fork server is still there")
"""


@pytest.mark.usefixtures("toy_tuner")
def test_a_paused_fork_server_ends_with_its_worker(tmp_path):
    assert subprocess.run([sys.executable, "-c", ADOPTER], cwd=tmp_path).returncode == 0


@pytest.mark.usefixtures("toy_tuner")
def test_a_fork_server_that_is_still_importing_ends_with_its_worker(tmp_path):
    slow = "import pathlib, time\npathlib.Path('importing').touch()\ntime.sleep(600)\n"
    (tmp_path / "toy_tuner.py").write_text(slow)
    preload = 'server.call(ForkServer.preload, "toy", INTERPRETER)'
    begin = (
        'server._connection.send(MethodCall(ForkServer.preload, "toy", INTERPRETER))\n'
        "    while not os.path.exists('importing'): time.sleep(0.01)"
    )
    program = "import time\nfrom farm.worker.calls import MethodCall\n" + ADOPTER.replace(preload, begin)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, timeout=60).returncode == 0


@pytest.mark.usefixtures("toy_tuner")
@pytest.mark.parametrize("size", [1, 1 << 20], ids=["a call that is sent at once", "one that fills the connection"])
def test_a_stopped_child_is_ended_as_a_crash(tmp_path, monkeypatch, size):
    slot = take_inventory(gpus=0).slots(cpu_class(1))[0]
    with closing(
        processes.ProcessFactory(tuner_named("toy"), Site(slot.hardware, tmp_path, tmp_path), slot)
    ) as factory:
        factory.warm_up()
        monkeypatch.setattr(processes, "_FROZEN_SECONDS", 1)
        child = factory.spawn()
        os.kill(child.pid, signal.SIGSTOP)
        with pytest.raises(ChildError) as raised:
            child.call(ChildHandler.unload, "x" * size)
        assert (raised.value.outcome, child.alive) == ("crash", False)
