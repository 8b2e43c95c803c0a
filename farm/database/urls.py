"""Parses database URLs as people write them, and describes them for messages."""

from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from farm.errors import InputError
from farm.home import farm_home
from farm.passwords import redact, redact_url


def parse_url(text: str | None) -> URL:
    """Returns a PostgreSQL URL, or a SQLite URL with an absolute path. Raises InputError for anything else.

    A plain path means SQLite, and no text means the database in farm's home.
    """
    if not text:
        return _sqlite(str(farm_home() / "farm.db"))
    if ":" not in text or ("://" not in text and Path(text).parent.is_dir() and text.startswith(("/", "."))):
        return _sqlite(text)
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise InputError(
            f"{redact_url(text)} is not a database URL: write sqlite:///FILE or postgresql://USER@HOST/DATABASE"
        ) from None
    if "@" in (url.host or ""):
        raise InputError(f"{redact_url(text)}: write an @ in a password as %40")
    if url.get_backend_name() == "sqlite":
        if url.host or url.database in (None, "", ":memory:"):
            raise InputError(f"{redact_url(text)} names no file: write sqlite:///relative.db or sqlite:////absolute.db")
        return _sqlite(str(url.database))
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "postgresql":
        return url
    raise InputError(f"{redact_url(text)}: the database must be SQLite or PostgreSQL, not {url.get_backend_name()}")


def sqlite_file(url: URL) -> Path | None:
    """Returns the database's file, or None for PostgreSQL."""
    return Path(str(url.database)) if url.get_backend_name() == "sqlite" else None


def describe_url(url: URL) -> str:
    """Returns the file's path, or the URL without its password."""
    return str(sqlite_file(url) or redact(url.render_as_string(hide_password=True)))


def _sqlite(path: str) -> URL:
    return URL.create("sqlite", database=str(Path(path).expanduser().resolve()))
