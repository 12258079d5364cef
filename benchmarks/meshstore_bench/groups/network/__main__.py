"""One of the group's processes. Monarch would copy an actor's class that was defined here."""

import asyncio
import sys

from .peer import obey

if __name__ == "__main__":
    asyncio.run(obey(*sys.argv[1:]))
