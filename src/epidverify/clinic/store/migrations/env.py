"""Alembic runs this, on the connection and inside the transaction that `Store` gives it."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
