"""Keeps a forked child, such as a DataLoader worker, from disturbing its parent's connections.

The child drops its copies of the parent's sockets, so that they close when the parent dies, and the
store notices. Views from `ts.view` are the exception. The child inherits those tensors, so their
bytes must stay leased while either process lives. The child therefore keeps the links that hold
them, and the parent keeps its mappings until a pipe shows that the child has exited.
"""

import asyncio
import os
import threading
from weakref import WeakKeyDictionary

from meshstore_core.memory import Mapping
from meshstore_core.net.link import Link, open_links

from . import bridge

# The mapping behind each living view, and the link that holds its lease.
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
            # Replace it rather than close it, as the inherited link still owns that number.
            os.dup2(nothing, fd, inheritable=False)
    os.close(nothing)
    _inherited.extend(open_links.values())
    open_links.clear()
    viewed.clear()


_inherited: list[Link] = []
os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
