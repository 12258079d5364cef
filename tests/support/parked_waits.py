"""Lets a test act at the moment when a call is waiting in the store for a new version."""

import threading

import meshstore.sync as ts
from meshstore._tensors.client.connection import Connection
from meshstore_core.messages.to_controller import Wait


def once_a_call_waits(monkeypatch, store_name, action):
    """Run `action` on another thread, once this process's next wait has reached the controller."""
    call = Connection.call

    def act():
        ts.keys(store_name=store_name)  # a round trip that follows the wait on the same connection
        action()

    def watched(connection, request, *args, **options):
        if isinstance(request, Wait):
            monkeypatch.setattr(Connection, "call", call)
            threading.Thread(target=act).start()
        return call(connection, request, *args, **options)

    monkeypatch.setattr(Connection, "call", watched)
