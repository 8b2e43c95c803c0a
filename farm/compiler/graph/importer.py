"""Turns a functional ATen graph into a graph of nodes and views.

A view operator becomes a view, a call on weights alone becomes a static PyTorch node, and any other call goes to its
rule (see `aten_rules.py`). What no rule takes becomes a PyTorch node, so an unknown operator is never an error.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from farm.compiler.graph import (  # noqa: F401  (they register their rules)
    aten_layer_rules,
    aten_quantised_product_rules,
    aten_quantised_rules,
    aten_reduction_rules,
)
from farm.compiler.graph.affine import BYTE_DTYPES
from farm.compiler.graph.aten_rules import PATTERNS, RULES, AtenCall, Attention, BetterInPyTorchError, NoRuleError
from farm.compiler.graph.aten_size_rules import TAKE_SIZES, with_size_as_tensor
from farm.compiler.graph.builder import GraphBuilder
from farm.compiler.graph.eager_layouts import KERNEL_DTYPES, EagerLayouts, example_of, tensors_in
from farm.compiler.graph.nodes import Node, Shape, UntraceableError, View, inverse, memory_order
from farm.compiler.graph.quantised_weights import within_four_bits
from farm.compiler.graph.sizes import UndecidedSizeError, sizes_in
from farm.compiler.graph.symbols import SymbolTable
from farm.compiler.graph.view_operators import symbolic_view

_RULED_NAMESPACES = ("aten", "prims", "quantized_decomposed")
KNOWN_NAMESPACES = (*_RULED_NAMESPACES, "farm")  # of the operators that are not a user's, which may do anything
_RESHAPES = ("view.default", "_unsafe_view.default", "_reshape_alias.default")
_VIEWS = {"alias", "detach", "diagonal", "expand", "lift_fresh", "permute", "select", "slice", "split", "squeeze", "t"}
_VIEWS |= {"split_with_sizes", "transpose", "unbind", "unfold", "unsqueeze", "unsafe_split", "unsafe_split_with_sizes"}
_LOOKUPS = ("embedding", "gather", "index", "index_select", "_unsafe_index")
# Operators with these endings, and the overwrites, use only their operand's shape and dtype, so their result is static.
_READS_NO_VALUES = ("_like", "new_empty", "new_full", "new_ones", "new_zeros", "new_empty_strided")
_OVERWRITES = ("fill.Scalar", "zero.default")
# Tracing declares these operators' statistics as float32, and their kernels return them in half precision.
_DECLARED_WIDER = ("_native_batch_norm_legit_functional", "_batch_norm_with_update_functional")

_TO_NHWC = (0, 2, 3, 1)
# PyTorch has kernels of these for both layouts of an image.
_ON_IMAGES = {"convolution", "avg_pool2d", "_adaptive_avg_pool2d", "channel_shuffle"}
_ON_IMAGES |= {"_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}


@dataclass(frozen=True)
class ImportedGraph:
    """Holds the nodes of an ATen graph before fusion, including those that nothing reads."""

    inputs: list[Node]  # the arguments, and then the constants
    constants: list[torch.Tensor]
    nodes: list[Node]
    outputs: list[Any]  # views, and values that are not tensors
    effects: list[Node]  # assertions and random draws, which must run even if nothing reads them
    unsupported: dict[Node, str]  # the nodes that have no TVM form, with the names of their operators
    device: torch.device  # where the kernels' tensors are
    leaves_device: bool  # whether a tensor that is not static is on another device
    symbols: SymbolTable  # which is empty if all shapes are fixed
    integers: dict[fx.Node, View]  # the 8-bit integers that it computes in each call, by their FX nodes


def import_graph(
    module: fx.GraphModule,
    weights: Sequence[bool],
    kind: str | None,
    attention: Attention | None,
    standalone: bool,
    channels_last: bool,
) -> ImportedGraph:
    """Imports `module`. `weights` marks its static arguments, and `kind` is the kind of device to lower for.

    Outputs have the strides and aliases that they have in eager mode, unless the graph is `standalone`: then they are
    contiguous. The operators that stay in PyTorch get eager mode's strides too, except with `channels_last` for those
    on images that have kernels for that layout.
    """
    return _Importer(module, weights, kind, attention, channels_last).run(standalone)


class _Importer:
    """Imports one ATen graph, one FX node at a time."""

    def __init__(
        self,
        module: fx.GraphModule,
        weights: Sequence[bool],
        kind: str | None,
        attention: Attention | None,
        channels_last: bool,
    ) -> None:
        self._channels_last = channels_last
        self._module, self._weights, self._attention = module, weights, attention
        devices = [x.device for node in module.graph.nodes for x in tensors_in(node.meta.get("val"))]
        self._device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self._kind = kind or self._device.type
        self._build = GraphBuilder()
        self._symbols = SymbolTable([example_of(node) for node in module.graph.find_nodes(op="placeholder")])
        self._values: dict[fx.Node, Any] = {}  # what each FX node became: a view, a list of views, a size or None
        self._inputs: dict[fx.Node, Node] = {}
        self._constants: list[torch.Tensor] = []
        self._effects: list[Node] = []
        self._unsupported: dict[Node, str] = {}
        self._eager = EagerLayouts(self._build, self._symbols, self._device, self._values, self._inputs)

    def run(self, standalone: bool) -> ImportedGraph:
        *body, output = self._module.graph.nodes
        for node in body:
            self._values[node] = self._call(node) if node.op == "call_function" else self._input(node)
        convert = self._contiguous_output if standalone else self._eager.output
        outputs = [
            convert(x) if isinstance(self._values.get(x), View) else self._values.get(x, x) for x in output.args[0]
        ]
        inputs, nodes = list(self._inputs.values()), list(self._build.nodes)
        changing = (x for x, view in self._values.items() if isinstance(view, View) and not view.node.static)
        leaves = any(x.device != self._device for node in changing for x in tensors_in(example_of(node)))
        return ImportedGraph(
            inputs,
            self._constants,
            nodes,
            outputs,
            self._effects,
            self._unsupported,
            self._device,
            leaves,
            self._symbols,
            {x: view for x, view in self._values.items() if _is_computed_bytes(view)},
        )

    def _input(self, node: fx.Node) -> Any:
        """Adds an argument or a constant, as an opaque node for the tensor as given and a node for its buffer."""
        if node.op == "get_attr":
            constant = operator.attrgetter(node.target)(self._module)
            if not isinstance(constant, torch.Tensor):
                raise UntraceableError(f"TVM cannot import {next(iter(node.users)).target}")
            self._constants.append(constant)
            node.meta.setdefault("val", constant)
        static = node.op == "get_attr" or self._weights[len(self._inputs)]
        self._inputs[node] = given = Node("input", node.name, (), (), None, static=static)
        self._build.add(given, pure=False)
        if self._symbols.can_express(example_of(node)):
            return self._symbols.size(example_of(node))
        function = within_four_bits if static and node.meta.get("four_bits") else _same
        return self._in_pytorch(node, "input", function, [given.whole], {}, static)

    def _call(self, node: fx.Node) -> Any:
        """Imports one call, and returns its view, a list of views, or None if it has no result to keep."""
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        if self._symbols.can_express(example_of(node)):
            return self._symbols.size(example_of(node))
        if node.target is operator.getitem:
            if isinstance(args[0], list):
                return args[0][args[1]] if node.users else None
            return self._in_pytorch(node, "getitem", node.target, args, {}, args[0].node.static)
        if not isinstance(node.target, torch._ops.OpOverload):
            if self._symbols and isinstance(example_of(node), torch.SymFloat | torch.SymBool | float | bool):
                return self._in_pytorch(node, node.target.__name__, node.target, args, kwargs, False)
            raise UntraceableError(f"TVM cannot import {node.target}")
        name, operands = node.target.__name__, [self._values[x] for x in node.all_input_nodes]
        if name.startswith("_assert_tensor_metadata"):
            return None
        try:
            if node.target.namespace == "aten" and (view := self._view(node, name, args, kwargs)) is not None:
                return view
            is_fixed = not sizes_in([x.sizes if isinstance(x, View) else x for x in operands])
            views = [x for x in operands if isinstance(x, View)]
            reads_no_values = name in _OVERWRITES or name.split(".")[0].endswith(_READS_NO_VALUES)
            if reads_no_values and _is_pure(node) and is_fixed and all(view.dtype for view in views):
                example = example_of(node.args[0])
                blank = self._build.zero(example.dtype, example.device).expand(args[0].shape)
                return self._in_pytorch(node, name, node.target, [blank, *args[1:]], kwargs, True)
            if _is_pure(node) and is_fixed and all(view.node.static for view in views) and not _dequantizes(node):
                return self._fall_back(node, static=True)
            return self._by_rule(node, args, kwargs)
        except (BetterInPyTorchError, UndecidedSizeError):
            return self._fall_back(node)
        except NoRuleError:
            result = self._fall_back(node)
            if not name.startswith("_assert"):
                self._unsupported[result.node] = str(node.target)
            return result

    def _view(self, node: fx.Node, name: str, args: Any, kwargs: Any) -> Any:
        """Returns the result of a view operator, or None if the call is not one that can be imported as a view."""
        packet, results = name.split(".")[0], [self._symbols.placement(x).shape for x in tensors_in(example_of(node))]
        if name in _RESHAPES and 0 not in results[0] and args[0].dtype in KERNEL_DTYPES:
            return self._build.reshape(args[0], results[0])
        if packet in _VIEWS and sizes_in((args[0].node.shape, args[0].sizes, args[1:], tuple(kwargs.values()))):
            return symbolic_view(packet, args[0], _with_defaults(node.target, args, kwargs)[1:], results)
        if packet in _VIEWS:
            return args[0].through(lambda tensor: node.target(tensor, *args[1:], **kwargs))
        return self._eager.as_strided(node) if name == "as_strided.default" else None

    def _by_rule(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Imports the call as a lookup or by its rule. Raises NoRuleError if it has to run in PyTorch."""
        overload, packet = node.target.__name__, node.target.overloadpacket.__name__
        results, examples = tensors_in(example_of(node)), fx.node.map_arg(node.args, _example_or_zero)
        if any(isinstance(x := self._values[used], View) and x.dtype is None for used in node.all_input_nodes):
            raise BetterInPyTorchError  # an operand is a number that only PyTorch can compute
        if node.target.namespace not in _RULED_NAMESPACES or not results:
            raise NoRuleError
        tensors = [results[0], *(x for used in node.all_input_nodes for x in tensors_in(example_of(used)))]
        empty = any(0 in self._symbols.placement(x).shape for x in (results[:1] if packet == "cat" else tensors))
        if empty or any(x.device != self._device for x in tensors):
            raise BetterInPyTorchError
        if any(x.dtype not in KERNEL_DTYPES for x in tensors) or any(isinstance(x, complex) for x in args):
            raise NoRuleError
        shape, dtype = self._symbols.placement(results[0]).shape, results[0].dtype
        call = AtenCall(self._build, packet, shape, dtype, examples, self._kind, self._attention, self._device)
        arguments = _with_defaults(node.target, args, kwargs)
        if (pattern := PATTERNS.get(overload) or PATTERNS.get(packet)) and (found := pattern(call, *arguments)):
            return found
        if packet in _LOOKUPS and all(x.dtype in (torch.int32, torch.int64) for x in tensors[2:]):
            return self._build.add(Node("lookup", packet, tuple(args), shape, dtype, node.target, dict(kwargs)))
        rule = RULES.get(overload) or RULES.get(packet)
        if rule is None or (node.target.namespace == "prims" and packet != "convert_element_type"):
            raise NoRuleError
        if sizes_in(arguments) and packet not in TAKE_SIZES:
            arguments = with_size_as_tensor(call, arguments)
        result = rule(call, *arguments)
        if isinstance(result, list) and any(user.users and user.args[1] >= len(result) for user in node.users):
            raise NoRuleError
        first = result[0] if isinstance(result, list) else result
        if first.shape != shape and sizes_in((first.shape, shape)):
            raise UndecidedSizeError(f"only a guard says that {first.shape} is {shape}")
        assert (first.shape, first.dtype) == (shape, dtype), f"the rule for {node.target} gave {first.shape}"
        return result

    def _fall_back(self, node: fx.Node, static: bool = False) -> View:
        """Leaves the call to PyTorch. Its operands get eager mode's strides, since an operator may count on them.

        A static call that is not a view takes its operands as they are.
        """
        if self._channels_last and not static and _takes_channels_last(node):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._as_channels_last)
            return self._in_pytorch(node, str(node.target), node.target, args, kwargs, False, _TO_NHWC)
        convert = self._values.__getitem__ if static and not node.target.is_view else self._eager.operand
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), convert)
        function = _copied(node.target) if node.target.is_view else node.target
        if node.target.overloadpacket.__name__ in _DECLARED_WIDER:
            function = _as_declared(function, [x.dtype for x in example_of(node)])
        result = self._in_pytorch(node, str(node.target), function, args, kwargs, static)
        if not node.target._schema.returns or draws_random_numbers(node):
            self._effects.append(result.node)
        return result

    def _as_channels_last(self, node: fx.Node) -> Any:
        """Returns an image or a filter with its channels innermost, and any other operand as eager mode has it."""
        view = self._values[node]
        if not isinstance(view, View) or len(view.shape) != len(_TO_NHWC):
            return self._eager.operand(node)
        return self._build.contiguous(view.permute(_TO_NHWC)).permute(inverse(_TO_NHWC))

    def _in_pytorch(
        self, node: fx.Node, name: str, function: Any, args: Any, kwargs: Any, static: bool, order: Shape | None = None
    ) -> View:
        """Adds a PyTorch node for `node`'s result, stored in that memory `order`, or else in eager mode's.

        `name` becomes the node's name, which stored model keys hash, so the callers' names must not change.
        """
        example = node.meta.get("val")
        made = Node("pytorch", name, tuple(args), (), None, function, dict(kwargs), static=static)
        if not isinstance(example, torch.Tensor):
            return self._build.add(made, pure=static)
        if example.layout != torch.strided or not all(map(self._symbols.can_express, example.shape)):
            raise UntraceableError(f"{name} gives a tensor that is sparse, or whose shape depends on the data")
        shape, strides, _ = self._symbols.placement(example)
        order = order or memory_order(shape, strides)
        made.shape, made.dtype = tuple(shape[axis] for axis in order), example.dtype
        made.static = static and not sizes_in(shape)
        made.order = None if order == tuple(sorted(order)) else order
        return self._build.add(made, pure=static).permute(inverse(order))

    def _contiguous_output(self, node: fx.Node) -> View:
        """Returns an output of a standalone graph, which is contiguous and written by a kernel."""
        view = self._values[node]
        return view if view.is_contiguous and view.node.kind != "pytorch" else self._build.copy(view)


def _takes_channels_last(node: fx.Node) -> bool:
    """Says whether the call makes an image of floats from another, neither of them empty, in either layout."""
    if node.target.namespace != "aten" or node.target.overloadpacket.__name__ not in _ON_IMAGES:
        return False
    images = example_of(node), example_of(node.args[0])
    return all(x.dim() == len(_TO_NHWC) and x.is_floating_point() and type(n := x.numel()) is int and n for x in images)


def _is_computed_bytes(value: Any) -> bool:
    return isinstance(value, View) and value.dtype in BYTE_DTYPES and value.node.name in ("quantize", "cast")


def _example_or_zero(node: fx.Node) -> Any:
    """Returns the example, or for a size, a plain integer, which PyTorch can look at without adding a guard."""
    return 0 if isinstance(example_of(node), torch.SymInt) else example_of(node)


def draws_random_numbers(node: fx.Node) -> bool:
    """Says whether the call advances the random generator, which dropout that is switched off does not."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    names = (argument.name for argument in node.target._schema.arguments)
    arguments = dict(zip(names, _with_defaults(node.target, node.args, node.kwargs), strict=True))
    return bool(arguments.get("dropout_p", True)) and arguments.get("train") is not False


def _is_pure(node: fx.Node) -> bool:
    """Says whether the call is known to do nothing but compute a result from its arguments."""
    ours = node.target.namespace in KNOWN_NAMESPACES
    return ours and bool(node.target._schema.returns) and not draws_random_numbers(node)


def _dequantizes(node: fx.Node) -> bool:
    """Says whether the call turns a matrix of 8-bit integers into floats. Folding that would undo the quantisation."""
    result = example_of(node)
    if not isinstance(result, torch.Tensor) or not result.is_floating_point() or sum(n > 1 for n in result.shape) < 2:
        return False
    operands = [x for used in node.all_input_nodes for x in tensors_in(example_of(used))]
    return any(x.dtype in BYTE_DTYPES and x.shape == result.shape for x in operands)


def _with_defaults(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Returns all of the operator's arguments in the order of its schema, with the defaults filled in."""
    return [*args, *(kwargs.get(x.name, x.default_value) for x in target._schema.arguments[len(args) :])]


def _copied(view_operator: Any) -> Any:
    """Wraps a view operator so that it returns copies, since a node's buffer must not alias another's."""
    return lambda *args, **kwargs: torch.utils._pytree.tree_map(torch.clone, view_operator(*args, **kwargs))


def _as_declared(function: Any, dtypes: Sequence[torch.dtype]) -> Any:
    """Wraps an operator so that its results have these dtypes, which the rest of the graph was traced with."""
    return lambda *args: [result.to(dtype) for result, dtype in zip(function(*args), dtypes, strict=True)]


def _same(value: Any) -> Any:
    return value
