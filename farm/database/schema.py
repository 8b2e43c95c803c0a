"""Defines the tables.

A record's `body` is the record itself. Its other columns, and the tables `tasks` and `labels`, only index it.
"""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, MetaData, Table, Text

VERSION_TABLE = "farm_format"  # Alembic's version table; each revision is named after the format that it makes

_Ordered = Text().with_variant(Text(collation="C"), "postgresql")  # compares as Python does, whatever the locale
_Serial = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData()

workloads = Table(
    "workloads",
    metadata,
    Column("key", _Ordered, primary_key=True),
    Column("family", _Ordered, nullable=False, index=True),
    Column("body", _Ordered, nullable=False),
)

tasks = Table(
    "tasks",
    metadata,
    Column("task", _Ordered, primary_key=True),
    Column("workload", _Ordered, nullable=False, index=True),
    Column("tuner", Text, nullable=False),
    Column("hardware", Text, nullable=False),
    Column("toolchain", Text, nullable=False),
)

# The campaign names and workload names under which each task has been measured.
labels = Table(
    "labels",
    metadata,
    Column("task", _Ordered, primary_key=True),
    Column("campaign", _Ordered, primary_key=True),
    Column("name", _Ordered, primary_key=True),
)

records = Table(
    "records",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("id", _Ordered, nullable=False, unique=True),
    Column("task", _Ordered, nullable=False),  # empty for revocations and unknown kinds
    Column("kind", _Ordered, nullable=False),
    Column("status", _Ordered),  # a trial's outcome, or "unchecked" for an ok that was not checked
    Column("microseconds", Double),
    Column("candidate", _Ordered),  # the start of its key
    Column("node", Text),
    Column("time", Double, nullable=False),
    Column("run", _Ordered),  # the run that added it to this database
    Column("body", Text, nullable=False),
    # Covers the queries that choose winners, so that only the chosen records, and any that tie, are read.
    Index("ix_records_task", "task", "kind", "status", "microseconds", "candidate", "node", "time"),
)

runs = Table(
    "runs",
    metadata,
    Column("id", _Ordered, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("started", Double, nullable=False),
    Column("ended", Double),
    Column("details", Text, nullable=False),
    Column("summary", Text, nullable=False),
    Column("published", Text),  # the status that MLflow shows, or null while MLflow is not up to date
    Column("link", Text),
)

# The records that MLflow does not have yet.
outbox = Table(
    "outbox",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("run", _Ordered, nullable=False, index=True),
    Column("records", Text, nullable=False),  # a JSON list of their serials
)
