"""Control over the memory that a kernel sees: poisoned allocations, guard bands, and undoing its writes."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from farm.measure.guard_bands import GuardedBuffer
from farm.measure.outcomes import WrongResultError
from farm.runtime.capture.arguments import bytes_of, map_tensors, tensors_in, view_into
from farm.runtime.triton.intercept import Arguments, Handler, Keywords, handled_by
from farm.runtime.triton.launch import Launch

# In every float format the first byte makes a NaN, and the second a finite number, which atomics would change.
_PATTERNS = (0xFF, 0x3C)
_NARROWEST_BAND, _WIDEST_BAND, _ALIGNMENT = 1 << 18, 1 << 24, 512

_aten = torch.ops.aten
_UNINITIALISED = {
    _aten.empty,
    _aten.empty_like,
    _aten.empty_permuted,
    _aten.empty_strided,
    _aten.new_empty,
    _aten.new_empty_strided,
}
_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Allocations(TorchDispatchMode):
    """Fills what `torch.empty` and its kin return: differently on odd and even turns, or with zeros for None."""

    def __init__(self, turn: int | None, keep: list[Any] | None = None) -> None:
        super().__init__()
        self._turn, self._keep = turn, keep
        self.host_reads = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import all of Dynamo

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op.overloadpacket in _UNINITIALISED:
            if result.is_floating_point():
                bytes_of(result.untyped_storage()).fill_(0 if self._turn is None else _PATTERNS[self._turn % 2])
            else:  # integers may be used as indices, so theirs stay small
                result.fill_((self._turn or 0) % 2)
        is_download = op.overloadpacket is _aten._to_copy and result.device != args[0].device
        self.host_reads += is_download or not _READS_DATA.isdisjoint(op.tags)
        if self._keep is not None:
            self._keep.append(result)
        return result


class Copies:
    """A launch's arguments on copies of their storages, each between two bands of a known byte."""

    def __init__(self, args: Arguments, kwargs: Keywords, device: str, turn: int = 0) -> None:
        self._device, self._pattern = device, _PATTERNS[turn % 2]
        self._copies: dict[int, tuple[torch.UntypedStorage, GuardedBuffer]] = {}
        self.args = tuple(map_tensors(value, self._moved) for value in args)
        self.kwargs = {name: map_tensors(value, self._moved) for name, value in kwargs.items()}

    @property
    def buffers(self) -> list[torch.Tensor]:
        return [copy.bytes for _, copy in self._copies.values()]

    def write_back(self, names: dict[int, str]) -> None:
        """Raises WrongResultError if a band was touched. `names` are by the id of a storage."""
        for storage, copy in self._copies.values():
            if side := copy.take_overwritten():
                raise WrongResultError(f"it writes {side} of {names[id(storage)]}")
            bytes_of(storage).copy_(copy.bytes)

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if tensor.device.type != self._device:
            return tensor
        if id(storage) not in self._copies:
            band = min(max(storage.nbytes(), _NARROWEST_BAND), _WIDEST_BAND) // _ALIGNMENT * _ALIGNMENT
            start = band + storage.data_ptr() % _ALIGNMENT
            copy = GuardedBuffer(storage.nbytes(), start, band, self._pattern, tensor.device)
            copy.bytes.copy_(bytes_of(storage))
            self._copies[id(storage)] = storage, copy
        _, copy = self._copies[id(storage)]
        offset = copy.start + tensor.storage_offset() * tensor.element_size()
        return view_into(copy.padded, offset, tensor.dtype, tensor.shape, tensor.stride())


class Guards(Handler):
    """Runs jit launches between guard bands. Below the autotuner, so that its hooks see the real arguments."""

    def __init__(self, device: str, turn: int) -> None:
        self._device, self._turn = device, turn

    def jit(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        return self._guarded(Launch(kernel, args, kwargs), lambda *a, **k: kernel.farm_run(kernel, *a, **k))

    def run(self, launch: Launch, config: Any) -> Any:
        if not launch.autotuned:
            return self._guarded(launch, launch.runner(config))
        with handled_by(self):
            return launch.run(config)

    def _guarded(self, launch: Launch, run: Callable[..., Any]) -> Any:
        if launch.mentions("pointer_type"):  # addresses passed as data would still lead to the originals
            return run(*launch.args, **launch.kwargs)
        copies = Copies(launch.args, launch.kwargs, self._device, self._turn)
        result = run(*copies.args, **copies.kwargs)
        copies.write_back({id(t.untyped_storage()): name for name, v in launch.named.items() for t in tensors_in(v)})
        return result


class Undo:
    """Puts back the tensors that outlive a call, such as a cached workspace, so that no config inherits another's."""

    def __init__(self) -> None:
        self._saved: weakref.WeakKeyDictionary[Any, tuple[Any, torch.Tensor]] = weakref.WeakKeyDictionary()
        self._in_last_call: set[Any] = set()

    def next_call(self) -> None:
        self._in_last_call.clear()

    def note(self, launch: Launch) -> None:
        self._in_last_call.add(launch.function.__code__)
        for storage in (tensor.untyped_storage() for tensor in tensors_in([*launch.named.values()])):
            if storage not in self._saved:
                self._saved[storage] = launch.function.__code__, bytes_of(storage).clone()

    def rewind(self) -> None:
        for storage, (function, content) in list(self._saved.items()):
            # A kernel that ran only in the first call was preparing something that the later calls rely on.
            if function in self._in_last_call and storage.nbytes() == len(content):
                bytes_of(storage).copy_(content)
