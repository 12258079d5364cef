"""The protocol by which clients, volumes and the controller talk to each other.

It is the same over Unix sockets, TCP and TLS: an authenticated handshake, and then requests and
replies, of which many may be in flight on one connection.

    frames.py          The handshake and the wire format. Start here.
    link.py            The calling end of a connection.
    server.py          The serving end.
    leases.py          Keeps a volume from reusing memory that a client is copying.
    batches.py         Runs a copy plan across a connection.
    spares.py          The buffers that batches reuse.
    interfaces.py      Which address and ports a process listens on.
    sockets.py         Dialing, socket options, and the limit on open files.
    tls.py             The keys that encrypt between hosts.
    tls_transport.py   Moves bytes through TLS.
"""
