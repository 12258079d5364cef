"""The meshstore service: the processes that hold a store's data.

They run apart from the user's processes and never import torch. Monarch places and supervises them.
Requests reach them over their own sockets (see `meshstore_core.net`).

    launch.py       What the client calls to start, extend, find and stop a store.
    supervisor.py   The actor in the driver that owns every store of a Monarch job.
    processes.py    Starts one store's processes, and replaces those that die.
    fencing.py      Makes sure that a silent process is dead before it is replaced.
    actor.py        What the Monarch actors have in common.
    controller/     The process that answers requests about keys and versions.
    catalog/        The controller's state, as plain classes with no I/O.
    volume/         The processes that hold the tensor bytes.
"""
