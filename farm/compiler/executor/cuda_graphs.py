"""Replays a call as one CUDA graph. A small model spends most of its time launching kernels otherwise."""

import gc
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch

from farm.compiler.executor import replays
from farm.compiler.graph.nodes import Node, View
from farm.compiler.graph.program import Program
from farm.errors import FallbackWarning

Tensors = dict[Node, torch.Tensor]
Run = Callable[[Sequence[Any]], Tensors]  # from a call's arguments to its results

# Libraries set themselves up during this call. Also, a model whose weights change on every call is never captured.
CALLS_BEFORE_CAPTURE = 1
# Each graph holds a copy of its inputs and outputs. There are more than the fewest while those fit in that many bytes.
_FEWEST_GRAPHS, _MOST_GRAPHS, _MOST_BYTES = 16, 256, 2**29
# A capture costs several calls, so a graph gives way only to sizes that have come this often since its own last call.
_CALLS_TO_REPLACE = 16
_MAX_REMEMBERED = 1024  # sets of sizes
_FEW_COPIES = 3  # more are quicker in one launch
# A smaller argument is always copied in. It may keep an address by chance, and each move costs a capture.
_IN_PLACE_BYTES = 2**20
_STREAMS = 32  # that PyTorch hands out in turns

_capturing = threading.Lock()
_pools: WeakValueDictionary[int, "GraphPool"] = WeakValueDictionary()  # by the stream that each captures on


def is_capturable(program: Program) -> bool:
    """Says whether the program can run as a CUDA graph.

    An operator that we do not know may wait for the device. An output that aliases an argument would alias the CUDA
    graph's copy of that argument instead.
    """
    graph = program.graph
    aliases = any(isinstance(view, View) and view.node.dtype is None for view in graph.outputs)
    unusual = aliases or program.unsupported or graph.effects or graph.leaves_device
    return graph.device.type == "cuda" and not unusual


class GraphPool:
    """Captures graphs that never run at the same time. They share their memory, and a stream's cuBLAS workspace."""

    def __init__(self) -> None:
        self._graphs: WeakSet[_Graph] = WeakSet()

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Returns a stream that no other pool has, if one is left, since its workspace lies in this pool's memory."""
        for _ in range(_STREAMS):
            stream = torch.cuda.Stream()
            if _pools.setdefault(stream.cuda_stream, self) is self:
                break
        return stream

    def capture(self, graph: "_Graph", run: Callable[[], Tensors]) -> Tensors:
        """Records what `run` launches. Unlike `torch.cuda.graph`, it does not wait for the device."""
        beside = next(iter(self._graphs), None)
        with _only_capture(), torch.cuda.stream(self._stream):
            free, total = torch.cuda.mem_get_info()
            if free < total / 2 and free < torch.cuda.memory_reserved():  # the second is slow to ask
                torch.cuda.empty_cache()  # a capture cannot use torch's cached blocks
            with _captured(graph.launches, beside.launches.pool() if beside else torch.cuda.graph_pool_handle()):
                results = run()
        self._graphs.add(graph)
        return results


@contextmanager
def _captured(graph: torch.cuda.CUDAGraph, memory: Any) -> Iterator[None]:
    """Captures what is launched within. If that fails, it ends what PyTorch would leave in the state of capturing."""
    graph.capture_begin(memory, capture_error_mode="thread_local")
    try:
        try:
            yield
        finally:
            graph.capture_end()
    except RuntimeError:
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), memory)
        (spare := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
        torch.cuda._sleep(1)
        spare.capture_end()  # only a capture that succeeds lets the generator of random numbers be used again
        raise


@contextmanager
def _only_capture() -> Iterator[None]:
    """Keeps other captures out, as PyTorch requires, and pauses the collector. Freeing a graph would end a capture."""
    with _capturing:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()


@dataclass
class _History:
    """Remembers the calls of one set of sizes."""

    addresses: dict[int, int]  # of the arguments that have never moved, by position
    calls: deque[int] = field(default_factory=lambda: deque(maxlen=_CALLS_TO_REPLACE))  # when the latest came
    thread: threading.Thread | None = None  # that last ran them without a graph


class CudaGraphs:
    """Captures the calls of sizes that keep coming back as CUDA graphs, and replays them from then on.

    A graph has addresses built in, so these serve one set of weights, and one arena whose `moves` they `follow`.
    `changing` are the positions of the arguments that are not weights. A large one that has always been at the same
    address, as a static cache is, is read there, and the others are copied in before each replay.
    """

    def __init__(self, changing: Collection[int], pool: GraphPool) -> None:
        self.moves, self._changing, self._pool = 0, changing, pool
        self._now = 0  # counts the calls
        self._has_failed = False
        self._histories: dict[Hashable, _History] = {}
        self._graphs: dict[Hashable, _Graph] = {}

    def follow(self, moves: int) -> None:
        """Drops the graphs if the arena has moved. The sizes that had one get another in their next call."""
        if moves != self.moves:
            self.moves = moves
            self._graphs.clear()

    def replay(self, sizes: Hashable, args: Sequence[Any]) -> Tensors | None:
        """Returns the results of the graph that takes these arguments, or None if there is none."""
        graph = self._graphs.get(sizes)
        if not graph or _unmoved(graph.addresses, args) != graph.addresses:
            return None
        graph.last_call = self._now = self._now + 1
        return graph.replay(args)

    def call(self, sizes: Hashable, args: Sequence[Any], run: Run) -> Tensors:
        """Returns what `run` makes of the arguments."""
        if (results := self.replay(sizes, args)) is not None:
            return results
        if self._has_failed:
            return run(args)
        if outdated := self._graphs.get(sizes):
            addresses = _unmoved(outdated.addresses, args)
        else:
            history = self._noted(sizes, args)
            if len(history.calls) <= CALLS_BEFORE_CAPTURE or not self._make_room(history.calls):
                history.thread = threading.current_thread()
                return run(args)
            addresses = history.addresses
        copied = [n for n in self._changing if n not in addresses and torch.is_tensor(args[n])]
        if any(torch.empty_like(args[n], device="meta").stride() != args[n].stride() for n in copied):
            return run(args)
        if sizes not in self._histories or self._histories[sizes].thread is not threading.current_thread():
            run(args)  # cuBLAS and cuDNN set themselves up in each thread, which they cannot do during a capture
        try:
            self._graphs[sizes] = _Graph(args, copied, addresses, run, self._pool)
        except RuntimeError as error:  # such as a lack of memory, or another thread's wait for the whole device
            self._has_failed = True
            why = str(error).partition("\n")[0]
            warnings.warn(f"a CUDA graph could not be captured ({why}); no more will be", FallbackWarning, stacklevel=2)
        return self.call(sizes, args, run)

    def _noted(self, sizes: Hashable, args: Sequence[Any]) -> _History:
        if len(self._histories) > _MAX_REMEMBERED:
            self._histories.clear()
        if sizes not in self._histories:
            large = (n for n in self._changing if torch.is_tensor(args[n]) and args[n].nbytes >= _IN_PLACE_BYTES)
            self._histories[sizes] = _History({n: args[n].data_ptr() for n in large})
        history, self._now = self._histories[sizes], self._now + 1
        history.addresses = _unmoved(history.addresses, args)
        history.calls.append(self._now)
        return history

    def _make_room(self, calls: deque[int]) -> bool:
        """Says whether there is room for another graph, after dropping one that was idle during all these calls."""
        count = len(self._graphs)
        if count < _FEWEST_GRAPHS or (
            count < _MOST_GRAPHS and sum(x.size for x in self._graphs.values()) < _MOST_BYTES
        ):
            return True
        oldest = min(self._graphs, key=lambda sizes: self._graphs[sizes].last_call)
        if is_idle := len(calls) == _CALLS_TO_REPLACE and self._graphs[oldest].last_call < calls[0]:
            del self._graphs[oldest]
        return is_idle


class _Graph:
    """Holds one captured call, with its copies of the arguments at the positions `copied`."""

    def __init__(
        self, args: Sequence[Any], copied: list[int], addresses: dict[int, int], run: Run, pool: GraphPool
    ) -> None:
        self.last_call, self.addresses = 0, addresses
        with torch.inference_mode(False):  # so that they can be written in any mode
            copies = {n: torch.empty_like(args[n]) for n in copied}
        self.launches = torch.cuda.CUDAGraph()
        replays.exempt(self.launches)
        self._results = pool.capture(self, lambda: run([copies.get(n, x) for n, x in enumerate(args)]))
        self.size = sum(x.nbytes for x in (*copies.values(), *self._results.values()))
        self._input_groups, self._result_groups = _by_dtype(copies), _by_dtype(self._results)

    def replay(self, args: Sequence[Any]) -> Tensors:
        """Returns copies of the results, which the pool's next replay may overwrite."""
        for positions, copies in self._input_groups:
            _copy(copies, [args[n] for n in positions])
        self.launches.replay()
        results = {node: torch.empty_like(tensor) for node, tensor in self._results.items()}
        for nodes, captured in self._result_groups:
            _copy([results[node] for node in nodes], captured)
        return results


def _unmoved(addresses: dict[int, int], args: Sequence[Any]) -> dict[int, int]:
    return {n: address for n, address in addresses.items() if args[n].data_ptr() == address}


def _by_dtype(tensors: dict[Any, torch.Tensor]) -> list[tuple[list[Any], list[torch.Tensor]]]:
    """Returns the keys and the tensors of each dtype, since only those can be copied in one launch."""
    groups = defaultdict(list)
    for key, tensor in tensors.items():
        groups[tensor.dtype].append(key)
    return [(keys, [tensors[key] for key in keys]) for keys in groups.values()]


def _copy(to: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if len(to) > _FEW_COPIES:
        torch._foreach_copy_(to, sources)
    else:
        for tensor, source in zip(to, sources, strict=True):
            tensor.copy_(source)
