"""`meshstore serve` as a subprocess."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from meshstore_core import addresses


class Standing:
    def __init__(self, *flags, env=None, **options):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "meshstore", "serve", "--capacity", "64MiB", *map(str, flags)],
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )

    def ready(self):
        line = self.process.stdout.readline()
        assert "is ready" in line
        self.file = Path(line.split("Its address is in ")[1].strip())
        self.text = self.file.read_text().strip()
        self.address = addresses.parse(self.text)
        return self

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.stop()
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
