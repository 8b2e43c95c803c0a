import math

from farm.cluster.budget import allowance
from farm.cluster.ledger import Ledger
from farm.database.history import History
from farm.tuners.protocol import Case, Task
from tests.support import records

TASK = Task(records.workload(), (Case("input", "reference", "digest", {}),))


def stagnant(trials):
    return Ledger(TASK, History(records.trial(block, 100.0, check=TASK.check) for block in range(trials)))


def test_minutes_stop_a_converged_task_and_sooner_near_its_roofline():
    assert allowance(None, stagnant(40), 0, 60, roofline=50) == math.inf
    assert allowance(None, stagnant(100), 0, 60, roofline=50) == 0
    assert allowance(None, stagnant(20), 0, 60, roofline=95) == math.inf
    assert allowance(None, stagnant(40), 0, 60, roofline=95) == 0


def test_trials_alone_are_spent_in_full():
    assert allowance(128, stagnant(100), 8, math.inf, roofline=100) == 20
