import ast
from itertools import product

import pytest
import torch
from pydantic import TypeAdapter, ValidationError

from farm.errors import InputError
from farm.tuners.ranged_model import RangedModel
from farm.tuners.ranges import RangedShape, Ranges, awkward_sizes, contains, ranged_shapes, regions, sizes_to_check
from farm.tuners.user_model import UserModel

FUNCTION = ast.parse("def encoder(length, batch=2, width=8): ...").body[0]
RANGES = {"batch": {"from": 1, "to": 16}, "length": {"from": 1, "to": 256}}


def grouped(shapes, ranges=RANGES):
    return ranged_shapes(FUNCTION, "m.py:encoder", TypeAdapter(Ranges).validate_python(ranges), shapes)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"from": 9, "to": 3}, "`from` is 9, which is above `to`, 3"),
        ({"from": 1, "to": 2.5}, "whole number, not 2.5"),
        ({"from": True, "to": 4}, "whole number, not True"),
        ({"from": -1, "to": 4}, "greater than or equal to 0"),
        ([1, 4], "should look like {from: 1, to: 256}"),
    ],
)
def test_a_bad_range_is_refused(written, message):
    with pytest.raises(ValidationError) as raised:
        grouped([{}], {"length": written})
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("shapes", "ranges", "message"),
    [
        ([{}], {"lenght": RANGES["length"]}, "takes no argument 'lenght'.*length"),
        ([{"length": 300}], RANGES, "length is 300, which is not in its range, 1 to 256"),
        ([{"length": "long"}], RANGES, "length is 'long'"),
        ([{"batch": 4}], RANGES, "length is missing"),
        ([{}], {"batch": RANGES["batch"]}, "length is missing"),
    ],
)
def test_names_and_listed_sizes_are_checked(shapes, ranges, message):
    with pytest.raises(InputError, match=message):
        grouped(shapes, ranges)


def test_shapes_are_grouped_by_their_fixed_arguments():
    narrow, wide = grouped([{"length": 7}, {"width": 64}, {"batch": 1, "length": 9}, {"batch": 2, "length": 7}])
    assert (narrow.shape, narrow.listed) == (RANGES, [{"batch": 2, "length": 7}, {"batch": 1, "length": 9}])
    assert (wide.shape, wide.listed) == (RANGES | {"width": 64}, [])


def test_awkward_sizes_are_the_ends_primes_and_the_neighbours_of_a_power_of_two():
    assert awkward_sizes(1, 256) == [1, 2, 13, 127, 128, 129, 251, 256]
    assert awkward_sizes(5, 5) == [5]


@pytest.mark.parametrize("ends", [(0, 0), (0, 5), (1, 1), (1, 2), (2, 3), (7, 40)])
def test_regions_cover_each_size_once_and_checks_stay_inside(ends):
    bounds = {"a": ends, "b": (1, 9)}
    for a, b in product(range(ends[0], ends[1] + 1), range(1, 10)):
        assert sum(contains(region, {"a": a, "b": b}) for region in regions(bounds)) == 1
    checked = sizes_to_check(bounds)
    assert all(contains(bounds, sizes) for sizes in checked)
    assert all({sizes[name] for sizes in checked} >= set(awkward_sizes(*bounds[name])) for name in bounds)


def test_one_graph_serves_a_region_with_only_the_varying_dimensions_dynamic():
    def load(shape):
        return UserModel(torch.nn.Bilinear(4, 3, 2), tuple(torch.ones(shape["a"] * shape["b"], 5, n) for n in (4, 3)))

    def backend(graph, inputs):
        graphs.append([node.meta["example_value"] for node in graph.graph.find_nodes(op="output")[0].args[0]])
        return graph

    graphs, model = [], RangedModel.load(load, RangedShape({}, {"a": (2, 9), "b": (1, 3)}))
    assert model.dimensions == [{0: {"a", "b"}}] * 2
    torch.compiler.reset()
    compiled = model.compiled(backend)
    for _, example in model.examples:
        assert torch.equal(compiled(*example.inputs), model.typical.module(*example.inputs))
    assert [[isinstance(size, int) for size in output.shape] for (output,) in graphs] == [[False, True, True]]


def test_a_range_may_not_change_the_weights():
    def load(shape):
        return UserModel(torch.nn.Linear(shape["n"], 2, bias=False), (torch.ones(shape["n"]),))

    with pytest.raises(InputError, match="weight changes its shape"):
        RangedModel.load(load, RangedShape({}, {"n": (2, 4)}))
