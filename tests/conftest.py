import atexit
import compileall
import gc
import os
import uuid

import pytest
from hypothesis import settings

from farm.hardware.cpu import cpu_class
from farm.hardware.gpus import visible_gpus
from tests.support.clusters import REPOSITORY
from tests.support.commands import Farm

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_DISABLE_AGENT_HINT": "1"}
# A thread that spins while it waits for work takes its core from the other tests.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "TVM_THREAD_POOL_SPIN_COUNT": "0", "OPENBLAS_THREAD_TIMEOUT": "4"}
for variable in ("FARM_CACHE_SIZE", "FARM_DATABASE", "MLFLOW_TRACKING_URI", "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
    os.environ.pop(variable, None)

pytest_plugins = ["tests.support.in_process", "tests.support.servers", "tests.support.shared_cluster"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # Under PYTHONDONTWRITEBYTECODE, each of the hundreds of processes that the tests start would compile farm again.
    compileall.compile_dir(REPOSITORY / "farm", quiet=2)
    paths = [str(REPOSITORY / "tests" / "support" / "startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # Any compiler has AVX2 and AVX-512, which Inductor takes seconds to try in a new cache. It still tries AMX.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector away from the frameworks' objects, which are many and never become garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
        gc.set_threshold(20_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    # Files with slow tests start first, so that no core idles while the other finishes one of them.
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)
    present = {"gpu": bool(visible_gpus()), "avx512": cpu_class().matches("avx512")}
    for item in items:
        for hardware, is_present in present.items():
            if not is_present and item.get_closest_marker(hardware):
                item.add_marker(pytest.mark.skip(reason=f"this machine has no {hardware}"))


@pytest.fixture(scope="session", autouse=True)
def _private_farm_home(tmp_path_factory):
    os.environ["FARM_HOME"] = str(tmp_path_factory.mktemp("farm-home"))
    os.environ["FARM_LOCKS"] = str(tmp_path_factory.mktemp("locks"))  # or a test's hang would stall the other tests
    os.environ["FARM_CACHE_DIR"] = str(tmp_path_factory.mktemp("code-cache"))


@pytest.fixture(autouse=True)
def _private_code_cache(tmp_path_factory):
    """Keeps what one test has compiled or checked from the next. The folder is made only if it is used."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FARM_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "code-caches" / uuid.uuid4().hex))
        yield


@pytest.fixture(scope="session")
def tracking_uri():
    """Sends nothing to MLflow, which takes seconds for each command. A test that needs it takes `mlflow_uri`."""
    return "none"


@pytest.fixture
def farm(tmp_path, tracking_uri):
    return Farm(tmp_path, tracking_uri)
