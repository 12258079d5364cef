"""What the store holds, as plain classes with no I/O. Start with `catalog.py`.

catalog.py     Every change to a key: begin, commit, publish, pin and delete.
versions.py    The records of one key: its published and pending versions, and their parts.
numbering.py   Which version number a rank's put gets.
admission.py   Whether that put may join the version, and whether its bytes are needed.
coverage.py    Whether a version's parts agree with each other and cover every element.
replicas.py    Whether the parts that hold the same entry have the same bytes.
teams.py       Which ranks a state dict waits for, if it has no `writers=`.
extents.py     Which volumes there are, and which of their extents are in use.
schemas.py     The schemas that versions use, by digest.
sessions.py    What each client has open, so that it can retry a request or die.
state.py       All of the above as one state machine, whose events the journal records.
"""
