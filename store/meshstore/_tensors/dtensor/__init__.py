"""Turns torch's tensors, meshes and modes into plain data.

The client's use of private torch APIs is gathered here, so that a new release of torch has few
places to break.

- `tensors.py`: a rank's local data and layout, for a DTensor or any other tensor. Start here.
- `meshes.py`: which ranks a mesh has, and which of them may be other pipeline stages.
- `wrappers.py`: tensor subclasses that keep their data in other tensors, such as torchao's.
- `lazy.py`: the tensors of `ts.weights`, which read only the elements that are used.
- `jobs.py`: identifies the process group's run, so that its ranks' puts can be matched.
- `modes.py`: hides the store's ops from torch's modes.
- `private.py`: looks up the private APIs, with a fallback for each that is missing.
"""
