"""Runs the migrations for Alembic, inside the transaction that `farm.database.connection` has begun."""

from alembic import context

from farm.database.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
