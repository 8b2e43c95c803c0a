"""Keeps transformers working beside a campaign's kernels.py, which hides Hugging Face's `kernels` package from it."""

import importlib.util
import os
import sys
from functools import cache
from types import ModuleType

from farm.runtime.imports import when_imported


@cache
def protect_transformers() -> None:
    """Arranges for the repair to run when transformers is imported, if it ever is."""
    when_imported("transformers.utils.import_utils", _hide_users_kernels)


def _hide_users_kernels(utils: ModuleType) -> None:
    """Hides a plain module named `kernels` while transformers looks for its package.

    transformers looks only once, and does without the package if it finds none.
    """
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
