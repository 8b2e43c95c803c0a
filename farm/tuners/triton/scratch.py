"""What the children of one node share: compiled kernels, votes, and locks on them."""

import os
from pathlib import Path

from farm.canonical import digest
from farm.tuners.protocol import Site


def scratch_path(site: Site, purpose: str, *identity: object) -> Path:
    folder = site.scratch / "triton" / purpose
    folder.mkdir(parents=True, exist_ok=True)
    return folder / digest(identity)[:32]


def share_compile_cache(site: Site) -> None:
    os.environ["TRITON_CACHE_DIR"] = str(site.scratch / "triton" / "cache")
