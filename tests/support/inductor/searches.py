"""Made-up tasks, and a loop that runs a search on made-up timings."""

from types import SimpleNamespace

from farm.canonical import canonical
from farm.runtime.inductor.gemms import ATEN
from farm.tuners.inductor.tasks import model_task, with_kernel_winners
from farm.tuners.protocol import Case
from tests.support.records import workload

PEAK = {"flops": 7e14, "bandwidth": 3e12}
H100 = {"peak": PEAK, "multiprocessors": 132, "shared_memory": 232448}


def tile(rows, columns, template="triton"):
    rest = {"BLOCK_K": 32, "GROUP_M": 8, "num_stages": 3, "num_warps": 4}
    return {"template": template, "BLOCK_M": rows, "BLOCK_N": columns} | rest


def drive(searcher, latency):
    trials = []
    while (batch := searcher.propose(8)) is not None:
        assert batch, "nothing is pending, so there is nothing to wait for"
        results = [{"candidate": each, "microseconds": latency(each), "samples": [latency(each)]} for each in batch]
        searcher.observe(results)
        trials += results
    assert len({canonical(trial["candidate"]) for trial in trials}) == len(trials)
    return trials


def won(*ranking):
    return SimpleNamespace(candidate=ranking[0], ranking=[{"candidate": each} for each in ranking], final={})


WINNERS = {"big": won(ATEN, tile(128, 128)), "small": won(tile(64, 64), ATEN), "conv": won(ATEN, tile(32, 32))}


def fusion_task(winners=WINNERS, **changes):
    space = {
        "device": "cuda",
        "peak": PEAK,
        "gemms": {"big": [7e10, 5e7], "small": [7e8, 1e6], "conv": [7e9, 3e7]},
        "variants": [
            {"settings": {}, "gemms": ["big", "small"]},
            {"settings": {"conv_1x1_as_mm": True}, "gemms": ["big", "conv", "small"]},
        ],
        "generated": [[0, 9e7], [0, 3e6]],
        "fusions": {"into_reduction": [[0, 6e7]], "horizontal": [[0, 3e6]]},
        "convolutions": True,
        "long_rows": False,
    }
    model = workload("model", work={"flops": 1, "bytes": 1, "dtype": "float16"})
    return with_kernel_winners(model_task(model, Case("inputs", "reference", "check", {}), space | changes), winners)
