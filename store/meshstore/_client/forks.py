"""Keeps a forked child, such as a DataLoader worker, and its parent out of each other's way.

The child gives up the parent's connections, so that they close when the parent dies. The
exception is views: the child has them too, so their bytes stay held for as long as either lives.
"""

import asyncio
import os
import threading
from weakref import WeakKeyDictionary

from meshstore_core.memory import Mapping
from meshstore_core.net.link import Link, open_links

from . import bridge

viewed: WeakKeyDictionary[Mapping, Link] = WeakKeyDictionary()

_forking = threading.local()


def _before() -> None:
    mappings = [ref() for ref in viewed.keyrefs()]
    _forking.views = (mappings, *os.pipe()) if mappings else None


def _in_parent() -> None:
    views, _forking.views = _forking.views, None
    if views is not None:
        mappings, child_exit, childs_end = views
        os.close(childs_end)
        bridge.post(_keep_until_closed, mappings, child_exit)


def _keep_until_closed(mappings: list[Mapping | None], fd: int) -> None:
    loop = asyncio.get_running_loop()

    def let_go() -> None:
        loop.remove_reader(fd)
        os.close(fd)
        mappings.clear()

    loop.add_reader(fd, let_go)


def _in_child() -> None:
    views, _forking.views = _forking.views, None
    if views is not None:
        os.close(views[1])
    holding = set(viewed.values())
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd, link in open_links.items():
        if link not in holding:
            os.dup2(nothing, fd, inheritable=False)  # its owner still thinks the number is in use
    os.close(nothing)
    _inherited.extend(open_links.values())
    open_links.clear()
    viewed.clear()


_inherited: list[Link] = []
os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
