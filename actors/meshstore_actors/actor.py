"""What the service's Monarch actors have in common."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable
from typing import Any

import uvloop
from monarch.actor import Port, concurrent_endpoint, context

from meshstore_core.errors import error_to_data
from meshstore_core.messages.requests import Outcome


def guarded_endpoint(method: Callable[..., Awaitable[Any]]) -> Any:
    """An endpoint that runs beside others and that no caller can harm. Call it through `ask`.

    Monarch fails an actor whose reply cannot be delivered or whose exception cannot be pickled,
    so replies are best effort and errors travel as data.
    """

    async def respond(self: Any, port: Port[Outcome[Any]], *args: Any) -> None:
        port.return_undeliverable = False
        try:
            outcome: Outcome[Any] = Outcome(await method(self, *args))
        except Exception as error:
            outcome = Outcome(None, error_to_data(error))
        port.send(outcome)

    functools.update_wrapper(respond, method, assigned=("__name__", "__qualname__", "__doc__"))
    del respond.__wrapped__  # type: ignore[attr-defined]  # Monarch must see the port parameter
    return concurrent_endpoint(respond, explicit_response_port=True)


def use_uvloop() -> None:
    """The bootstrap of the service's own processes."""
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())


def monarch_interface() -> tuple[str, str | None]:
    """Monarch's scheme here, and the address at which other hosts reach it, if they do.

    Unless told otherwise, the service listens exactly as widely as the job that placed it.
    """
    found = re.search(r"(tcp|tls)://\[?([^\]@]+?)\]?:\d+", str(context().actor_instance.proc_id))
    return (found[1], found[2]) if found else ("ipc", None)
