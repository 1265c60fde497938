"""The database's migrations, which `Store` applies in order."""
