"""The controller: the one process of a store that knows its keys and versions.

It wraps the catalog with a server. No tensor bytes pass through it, but those of small values.

    service.py   Answers requests. Start here.
    journal.py   Records each change, so that a new controller can take over.
    waiters.py   Answers the requests that wait for a new version.
    holders.py   Tracks who follows or pins which version.
    monitor.py   Watches the volumes, and tells them what to free.
    repair.py    Makes new replicas after a volume is lost.
    metrics.py   Serves Prometheus metrics.
    role.py      Starts all this.
"""
