"""Stop the server at a chosen write, in this process."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from sqlalchemy import Engine, event

from covey.server.storage import store, vault


class Crash(BaseException):
    """No handler in Covey carries on after it."""


@contextmanager
def crashing(point):
    """At that write, counting those to the database, the store and the vault, and commits."""
    left, writers = [point], set()

    def tick(*_):
        left[0] -= 1
        if left[0] == -1:
            raise Crash

    def statement(connection, _cursor, text, *_):
        if text.startswith(("INSERT", "UPDATE", "DELETE")):
            writers.add(connection)
            tick()

    def commit(connection):
        if connection in writers:
            tick()

    def ticking(write):
        return lambda *given, **named: tick() or write(*given, **named)

    with ExitStack() as stack:
        for name, listener in ("before_cursor_execute", statement), ("commit", commit):
            event.listen(Engine, name, listener)
            stack.callback(event.remove, Engine, name, listener)
        for module in store, vault:
            for name in "write_atomically", "remove":
                stack.enter_context(patch.object(module, name, ticking(getattr(module, name))))
        yield
