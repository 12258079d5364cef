"""Makes `torchstore` another name for meshstore. Only `meshstore run` puts this on the path."""

import sys
from importlib import import_module

for _module in ("", ".logging", ".spmd", ".strategy", ".transport", ".transport.types", ".utils"):
    sys.modules["torchstore" + _module] = import_module("meshstore" + _module)
