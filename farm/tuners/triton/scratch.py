"""Locates the files that the children of one node share: compiled kernels, votes, and locks."""

import os
from pathlib import Path

from farm.canonical import digest
from farm.tuners.protocol import Site


def scratch_path(site: Site, purpose: str, *identity: object) -> Path:
    """Returns a path that is the same for every child that gives this purpose and identity."""
    folder = site.scratch / "triton" / purpose
    folder.mkdir(parents=True, exist_ok=True)
    return folder / digest(identity)[:32]


def share_compile_cache(site: Site) -> None:
    """Points Triton at the node's cache, so that the child which times finds what the builders compiled."""
    os.environ["TRITON_CACHE_DIR"] = str(site.scratch / "triton" / "cache")
