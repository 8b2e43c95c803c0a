"""Parses database URLs as people write them, and describes them for messages."""

from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from farm.errors import InputError
from farm.home import farm_home
from farm.passwords import is_address, redact_url

_FORMS = "write sqlite:///FILE or postgresql://USER@HOST/DATABASE"


def parse_url(text: str | None) -> URL:
    """Returns a PostgreSQL URL, or a SQLite URL with an absolute path. Raises InputError for anything else.

    A plain path means SQLite, and no text means the database in farm's home.
    """
    if not text:
        return _sqlite(str(farm_home() / "farm.db"))
    if is_address(text) and "://" not in text.partition("=")[0]:
        raise InputError(f"{redact_url(text)} is not a database URL: {_FORMS}")
    if ":" not in text or ("://" not in text and Path(text).parent.is_dir() and text.startswith(("/", "."))):
        return _sqlite(text)
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise InputError(f"{redact_url(text)} is not a database URL: {_FORMS}") from None
    if "@" in (url.host or "") or (url.password and "@" in (url.database or "")):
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


def sqlite_url(file: Path) -> str:
    """Returns the URL of a SQLite file as text, with characters such as ? and % escaped."""
    text = _sqlite(str(file)).render_as_string()
    if sqlite_file(make_url(text)) != file.expanduser().resolve():
        raise InputError(f"SQLAlchemy before 2.1 cannot name {file} in a URL: upgrade it, or use a path with no ?")
    return text


def describe_url(url: URL) -> str:
    """Returns the file's path, or the URL without its password."""
    return str(sqlite_file(url) or redact_url(url.render_as_string(hide_password=True)))


def _sqlite(path: str) -> URL:
    return URL.create("sqlite", database=str(Path(path).expanduser().resolve()))
