"""Programs that read their input, fail, hang and leave processes behind."""

import os
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from farm.comparison.running import Program
from farm.errors import InputError


def shell(script, timeout=60):
    return Program(["sh", "-c", script], timeout)


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def standard_input(descriptor):
    saved = os.dup(0)
    os.dup2(descriptor, 0)
    os.close(descriptor)
    try:
        yield
    finally:
        os.dup2(saved, 0)
        os.close(saved)


def test_every_run_reads_a_file_from_where_the_shell_left_it(tmp_path):
    (tmp_path / "input").write_text("header\nbody\n")
    with standard_input(os.open(tmp_path / "input", os.O_RDONLY)):
        os.read(0, len("header\n"))
        program = shell("cat")
        assert [program.run(os.environ).output for _ in range(2)] == ["body\n"] * 2


def test_every_run_reads_all_of_a_long_pipe():
    with os.popen("seq 100000") as numbers, standard_input(os.dup(numbers.fileno())):
        program = shell("wc -l")
        assert [int(program.run(os.environ).output) for _ in range(3)] == [100000] * 3


@pytest.mark.parametrize(("script", "output"), [("true", ""), ("head -n 1", "one\n")])
def test_a_pipe_that_never_ends_holds_nothing_up(script, output):
    reading, writing = os.pipe()
    os.write(writing, b"one\n")
    with standard_input(reading):
        program = shell(script)
        assert [program.run(os.environ).output for _ in range(2)] == [output] * 2
    os.close(writing)


def test_a_terminal_counts_as_empty_input():
    ours, theirs = os.openpty()
    with standard_input(theirs):
        assert shell("cat").run(os.environ).status == 0
    os.close(ours)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (r"printf 'no \377 memory' >&2; exit 3", "exited with status 3 here. Its last lines:\n  no \ufffd memory"),
        ("kill -KILL $$", "was killed by signal 9 (Killed) here."),
    ],
)
def test_a_failure_is_described_with_the_programs_last_lines(script, message):
    assert shell(script).run(os.environ).describe_failure("here") == f"the program {message}"


def test_a_hanging_program_is_ended_with_its_ranks_even_those_in_other_sessions(monkeypatch):
    monkeypatch.setattr("farm.comparison.processes._GRACE_SECONDS", 0.3)
    ending = shell("trap '' TERM; setsid sleep 600 & echo $$ $!; wait", timeout=1).run(os.environ)
    assert ending.status is None and "must end by itself" in ending.describe_failure("here")
    assert len(ending.output.split()) == 2 and not any(map(is_alive, ending.output.split()))


def test_ranks_that_outlive_their_launcher_finish_and_idle_helpers_are_ended():
    rank = "i=0; while [ $i -lt 50000 ]; do i=$((i+1)); done; echo finished"
    helper, result = shell(f"sleep 600 & echo $!; ({rank}) &").run(os.environ).output.split()
    assert result == "finished" and not is_alive(helper)


def test_a_detached_helper_is_ended_and_an_earlier_child_is_not(monkeypatch):
    monkeypatch.setattr("farm.comparison.running._IDLE_SECONDS", 0.1)
    with psutil.Popen(["cat"], stdin=subprocess.PIPE) as earlier:
        helper = shell("setsid sh -c 'sleep 600 & echo $!'").run(os.environ).output
        assert not psutil.pid_exists(int(helper)) and is_alive(earlier.pid)


def test_what_cannot_be_run_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="no such program"):
        Program(["app.py"], 60)
    (script := tmp_path / "script").write_text("print(1)")
    script.chmod(0o755)
    with pytest.raises(InputError, match="Exec format error"):
        Program([str(script)], 60).run(os.environ)
