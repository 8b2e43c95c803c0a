"""Trains a heuristic on recorded timings (format: data/README.md) and reports its regret on other shapes.

    python benchmarks/heuristic_replay.py benchmarks/data/h100-matmul-landscape.csv.gz [TEST.csv]

Without TEST, each shape in turn is left out of training. Regret is the time of the first choice, or of the best of the
first five, over the shape's minimum, as a geometric mean over all shapes: where the model is unsure, its best guess
counts. A choice that fails counts as the slowest config, and at least as 4. The last line of output is JSON.
"""

import argparse
import json
import math
import time
import timeit
from pathlib import Path

from search_replay import read_timings

from farm.learning.distill import fit
from farm.learning.slowdowns import SlowdownMatrix
from farm.learning.validation import best_fixed_regret, cross_validate, score_shapes, summarise
from farm.runtime.heuristics.model import leaves


def microseconds_to_predict(model, context):
    """Returns the CPU time of predicting a top 5, from the fastest of five runs of 200 calls."""
    return min(timeit.repeat(lambda: model.predict(context, 5), number=200, repeat=5, timer=time.process_time)) * 5e3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="recorded timings, .csv or .csv.gz")
    parser.add_argument("test", type=Path, nargs="?", help="other shapes of the same kernel")
    parser.add_argument("--shape-columns", type=int, default=3, help="leading columns that are the shape (3)")
    arguments = parser.parse_args()

    def read(path):
        try:
            return SlowdownMatrix.from_groups(read_timings(path, arguments.shape_columns))
        except (OSError, ValueError) as error:
            parser.error(f"{path}: {error}")

    train = read(arguments.train)
    test = read(arguments.test) if arguments.test else train
    if len(train.contexts) < (1 if arguments.test else 2) or not test.contexts:
        parser.error("too few shapes have times for the same configs")
    if test.contexts[0].keys() != train.contexts[0].keys():
        parser.error("the two files have different shape columns")

    model = fit(train)
    if arguments.test:
        shape_scores = list(score_shapes(model, test))
    else:
        shape_scores = cross_validate(train, fit, folds=len(train.contexts))
    for context, score in zip(test.contexts, shape_scores, strict=True):
        unsure = "" if score.answered else " (unsure)"
        print(f"{context}: {math.exp(score.top_1):.4f}, top 5 {math.exp(score.top_5):.4f}{unsure}")
    fixed, leaf_count = best_fixed_regret(test), len(list(leaves(model.tree)))
    slowest = max(microseconds_to_predict(model, context) for context in train.contexts)
    print(f"best fixed config {fixed:.4f}; {leaf_count} leaves; a top 5 takes at most {slowest:.1f} µs of CPU")
    result = summarise(shape_scores)
    print(json.dumps({name: result[name] for name in ("top_1", "top_5", "worst", "answered")}))


if __name__ == "__main__":
    main()
