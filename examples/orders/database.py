"""SQLite, with one transaction for each attempt at a message."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar


class Database:
    def __init__(self, path: str) -> None:
        self._path = path
        self._current: ContextVar[sqlite3.Connection] = ContextVar("transaction")
        with self.transaction():
            self.execute("CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, status TEXT NOT NULL)")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits, or rolls back if the block raises."""
        with closing(sqlite3.connect(self._path)) as connection, connection, self._current.set(connection):
            yield

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._current.get().execute(statement, values)
