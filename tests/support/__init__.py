"""What the tests share: oracles, real ranks, servers and hosts. Nothing here is a test."""
