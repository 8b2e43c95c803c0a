"""Compares what a campaign's drivers acknowledged with what the database and MLflow hold."""

import json
from collections import Counter

from farm.canonical import digest
from farm.tracking.reader import read_mlflow


def audit_records(records, acknowledged, budgets, winners):
    """Counts the records that were lost or stored twice, and checks that each budget was spent exactly."""
    contents = {record["id"]: digest(record) for record in records}
    trials = [record for record in records if record["kind"] == "trial"]
    tried = Counter((trial["name"], digest(trial["candidate"])) for trial in trials)
    # A finalist that fails in its final gets a second trial, which says so.
    passed = Counter((trial["name"], digest(trial["candidate"])) for trial in trials if trial["outcome"] == "ok")
    # A final on a disturbed device is held again by the next run, on purpose.
    finals = Counter(record["name"] for record in records if record["kind"] == "final" and "slowdown" not in record)
    repeats = [count - 1 - (passed[key] == 1 and count == 2) for key, count in tried.items()]
    return {
        "acknowledged": len(acknowledged),
        "stored": len(records),
        "lost": sum(contents.get(identity) != content for identity, content in acknowledged.items()),
        "doubled": len(records) - len(contents) + sum(repeats) + finals.total() - len(finals),
        "budget": sum(budgets.values()),
        "trials": len(tried),
        "budget_met": Counter(name for name, _ in tried) == budgets,
        "tasks_without_winner": len(set(budgets) - {each.record["name"] for each in winners if each.winner}),
        "outcomes": Counter(trial["outcome"] for trial in trials),
    }


def audit_mlflow(uri, records):
    """Counts the records that MLflow lacks or has twice, and the runs that it still shows as running."""
    published = Counter(item.body for item in read_mlflow(uri) if hasattr(item, "id"))
    contents = {digest(json.loads(body)) for body in published}
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("farm").experiment_id], max_results=50_000)
    return {
        "mlflow_missing": sum(digest(record) not in contents for record in records),
        "mlflow_doubled": published.total() - len(published),
        "mlflow_runs_left_open": sum(run.info.status == "RUNNING" for run in runs),
    }
