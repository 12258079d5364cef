"""One authenticated, framed protocol for Unix and TCP sockets."""
