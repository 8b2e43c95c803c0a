"""Serves a kernel behind a wrapper that keeps its binary, without letting a binary run where it was not checked."""

from collections.abc import Hashable
from typing import Any

from farm.runtime.triton.fingerprint import is_triton_function
from farm.runtime.triton.intercept import Arguments, Keywords, LaunchHandler
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.signatures import Signer
from farm.runtime.triton.stock import is_capturing_graph
from farm.runtime.triton.wrappers import empty_copy, keep_changed_binaries

_MAX_COPIES = 1024


class ServedWrapper:
    """Holds the copies of one wrapper that keep binaries for `handler`.

    While the kernel runs only listed configs, one copy serves all launches, as the wrapper itself would. After that
    each signature has a copy, since the wrapper's own key may not tell apart launches that a check does.
    """

    def __init__(self, handler: LaunchHandler, wrapper: Any) -> None:
        self.handler, self._wrapper = handler, wrapper
        self._shared: Any = empty_copy(wrapper)
        self._by_key: dict[Hashable, Any] = {}  # by `Signer.key`
        self._kernel = wrapper.fn
        while not hasattr(self._kernel, "configs") and is_triton_function(self._kernel.fn):
            self._kernel = self._kernel.fn
        self._launch = Launch(self._kernel, (), {})
        self._sign = Signer(self._launch if self._launch.autotuned else Launch(wrapper.fn, (), {}))

    def launch(self, args: Arguments, kwargs: Keywords) -> Any:
        """Runs one launch. This is the hot path."""
        wrapper, launchers = self._wrapper, self._kernel.__dict__.get("farm_launchers")
        has_unlisted = launchers is not None and launchers.handler is self.handler and launchers.has_unlisted
        if not has_unlisted and (shared := self._shared) is not None:
            return wrapper.farm_wrapper_run(shared, *args, **kwargs)
        self._shared = None  # what it kept may hold the first launch's tensors
        if (copy := self._by_key.get(key := self._sign.key(args, kwargs))) is not None:
            return wrapper.farm_wrapper_run(copy, *args, **kwargs)
        result = wrapper.farm_wrapper_run(copy := empty_copy(wrapper), *args, **kwargs)
        is_rehearsal = kwargs.get("warmup") or is_capturing_graph(self._launch)  # so nothing could be checked
        if not is_rehearsal and len(self._by_key) < _MAX_COPIES and keep_changed_binaries(copy):
            self._by_key[key] = copy
        return result
