"""Names from a store or a file, made safe for a terminal."""


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot move the cursor or hide text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
