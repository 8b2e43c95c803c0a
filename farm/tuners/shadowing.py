"""A campaign's kernels.py hides the `kernels` package of Hugging Face, without which transformers fails to import."""

import importlib.util
import os
import sys
from functools import cache
from types import ModuleType

from farm.runtime.imports import when_imported


@cache
def protect_transformers() -> None:
    when_imported("transformers.utils.import_utils", _disown_a_plain_module)


def _disown_a_plain_module(utils: ModuleType) -> None:
    """transformers asks once whether it has the package, and does without it if not."""
    spec = importlib.util.find_spec("kernels")
    if spec is None or spec.submodule_search_locations is not None:
        return
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or from_pretrained insists on it
    users = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        utils.is_kernels_available()
    finally:
        del sys.modules["kernels"]
        if users:
            sys.modules["kernels"] = users
