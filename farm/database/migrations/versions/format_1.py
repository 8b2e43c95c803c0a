"""Creates the tables of format 1."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    ordered = Text().with_variant(Text(collation="C"), "postgresql")
    serial = BigInteger().with_variant(Integer, "sqlite")
    op.create_table(
        "workloads",
        Column("key", ordered, primary_key=True),
        Column("family", ordered, nullable=False, index=True),
        Column("body", ordered, nullable=False),
    )
    op.create_table(
        "tasks",
        Column("task", ordered, primary_key=True),
        Column("workload", ordered, nullable=False, index=True),
        Column("tuner", Text, nullable=False),
        Column("hardware", Text, nullable=False),
        Column("toolchain", Text, nullable=False),
    )
    op.create_table(
        "labels",
        Column("task", ordered, primary_key=True),
        Column("campaign", ordered, primary_key=True),
        Column("name", ordered, primary_key=True),
    )
    op.create_table(
        "records",
        Column("serial", serial, primary_key=True),
        Column("id", ordered, nullable=False, unique=True),
        Column("task", ordered, nullable=False),
        Column("kind", ordered, nullable=False),
        Column("status", ordered),
        Column("microseconds", Double),
        Column("candidate", ordered),
        Column("node", Text),
        Column("time", Double, nullable=False),
        Column("run", ordered),
        Column("body", Text, nullable=False),
    )
    op.create_index(
        "ix_records_task", "records", ["task", "kind", "status", "microseconds", "candidate", "node", "time"]
    )
    op.create_table(
        "runs",
        Column("id", ordered, primary_key=True),
        Column("kind", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("started", Double, nullable=False),
        Column("ended", Double),
        Column("details", Text, nullable=False),
        Column("summary", Text, nullable=False),
        Column("published", Text),
        Column("link", Text),
    )
    op.create_table(
        "outbox",
        Column("serial", serial, primary_key=True),
        Column("run", ordered, nullable=False, index=True),
        Column("records", Text, nullable=False),
    )
