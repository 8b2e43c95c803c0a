"""Tests how a heuristic's predictions serve the launches that have no winner."""

import pytest

from farm import MissError
from farm.hardware.classes import INTERPRETER
from farm.hardware.gpus import visible_gpus
from farm.runtime.folder import PulledFolder, write_folder
from farm.runtime.heuristics.subjects import subject_and_context
from farm.runtime.triton.toolchain import toolchain
from tests.support.heuristics import as_files, heuristic_record, one_leaf
from tests.support.triton.worker import worker


def folder_with(path, task, changes, span, hardware=INTERPRETER, versions=None, **fields):
    """Writes a folder in which the task's second config has won, with a heuristic for N in `span`.

    The heuristic ranks the task's first config with each of `changes` applied, in that order.
    """
    subject, context = subject_and_context(task.workload)
    configs = [task.stock[0] | change for change in changes]
    when = {name: value for name, value in context.items() if type(value) is not int}
    ranges = {name: [value, value, 1] for name, value in context.items() if name not in when} | {"N": span}
    record = heuristic_record(subject, hardware, versions or toolchain(hardware), one_leaf(configs, when, ranges))
    sections = PulledFolder(worker(hardware).pull(path / "winners", [(task, task.stock[1])])).sections()
    return write_folder(path / "winners", sections, files=as_files(record | fields)).path


@pytest.fixture(scope="module")
def task():
    return worker().discover("tricky.py:run_bump", shapes=[{"n": 104}])[0]


@pytest.fixture
def folder(tmp_path, task):
    return folder_with(tmp_path, task, [{"BLOCK": block} for block in (128, 64, 16)], [40, 400, 8])


def test_the_order_is_winner_then_heuristic_then_policy(folder):
    (runs, _), misses = worker().serve(folder, "programs.py:bump", 104, 200, 200, 800, on_miss="nearest")
    assert runs == [(True, 32), (True, 128), (True, 128), (True, 32)]
    predicted, unsure = misses
    assert "predicted, not checked" in predicted and "N=800 is outside its training range" in unsure


def test_only_an_unsure_heuristic_is_an_error(folder):
    assert worker().serve(folder, "programs.py:bump", 200, on_miss="error")[0] == ([(True, 128)], 0)
    with pytest.raises(MissError, match="unsure"):
        worker().serve(folder, "programs.py:bump", 800, on_miss="error")


def test_choices_pass_the_kernels_pruning(folder):
    assert worker().serve(folder, "programs.py:bump", 96, 48)[0] == ([(True, 64), (True, 16)], 0)


def test_a_size_less_divisible_than_all_in_training_gets_the_authors_own_config(folder):
    assert worker().serve(folder, "programs.py:bump", 201)[0] == ([(True, 16)], 0)


def test_a_widened_config_stays_within_the_sizes_that_it_was_checked_on(tmp_path, task):
    spans = [{"N": [40, 200]}, {"N": [40, 304]}, {"N": [40, 48]}]
    folder = folder_with(tmp_path, task, [{"BLOCK": block} for block in (128, 64, 16)], [40, 400, 8], spans=spans)
    assert worker().serve(folder, "programs.py:bump", 200, 208, 312)[0] == ([(True, 128), (True, 64), (True, 16)], 0)


def test_a_top_k_is_timed_and_leaves_the_arguments_as_they_were(folder):
    assert worker().serve(folder, "predicted.py:fastest_of", folder, 2, 200)[0] == (True, 64, 1)
    assert worker().serve(folder, "predicted.py:fastest_of", folder, 0, 200)[0] == (True, 32, 1)


def test_it_is_unsure_under_another_toolchain(tmp_path, task):
    folder = folder_with(tmp_path, task, [{"BLOCK": 128}], [40, 400, 8], versions={"triton": "0.1"})
    (runs, _), (miss,) = worker().serve(folder, "programs.py:bump", 200)
    assert runs == [(True, 16)] and "learned with triton 0.1" in miss


@pytest.mark.gpu
def test_a_choice_that_exceeds_shared_memory_is_passed_over(tmp_path):
    hardware = visible_gpus()[0].hardware
    (task,) = worker(hardware).discover("predicted.py:run_gram", shapes=[{"n": 1024}])
    changes = [{"BLOCK": 256, "num_stages": 8}, {"BLOCK": 64, "num_stages": 2}, {"BLOCK": 128, "num_stages": 2}]
    folder = folder_with(tmp_path, task, changes, [256, 8192, 256], hardware)
    result, misses = worker(hardware).serve(folder, "predicted.py:gram_stages", folder, 4096)
    assert result == (True, 2) and "predicted" in misses[0]
