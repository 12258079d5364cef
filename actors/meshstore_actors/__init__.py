"""The meshstore service: the processes that hold a store's data.

They run apart from the user's processes and never import torch. In a Monarch job they are actors,
and elsewhere children of the driver. Requests reach them over their own sockets.

    launch.py       What the client calls to start, extend, find and stop a store.
    job.py          The same for a Monarch job, by way of an actor in its driver.
    supervisor.py   The stores that this process drives.
    processes.py    Starts one store's processes, and replaces those that die.
    fencing.py      Makes sure that a silent process is dead before it is replaced.
    child.py        Runs a role in a child of the driver.
    actor.py        Runs a role in a Monarch actor.
    role.py         What the two roles have in common, which are:
    controller/     The process that answers requests about keys and versions.
    catalog/        The controller's state, as plain classes with no I/O.
    volume/         The processes that hold the tensor bytes.
"""
