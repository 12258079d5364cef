"""A stand-in for a GPU, so that the code that stages tensors in pinned memory runs anywhere."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from meshstore._transports import staging

BUFFER_BYTES = 4096


class LazyStream:
    """A stream that runs each op as late as CUDA may: only once something waits for it."""

    lock = threading.RLock()

    def __init__(self):
        self.ops, self.done = [], 0

    def record_event(self):
        return Event(self, len(self.ops))

    def wait_event(self, event):
        self.ops.append(event.synchronize)


class Event:
    def __init__(self, stream, count):
        self.stream, self.count = stream, count

    def synchronize(self):
        with LazyStream.lock, torch.inference_mode():
            while self.stream.done < self.count:
                self.stream.done += 1
                self.stream.ops[self.stream.done - 1]()


class FakeGPU:
    """Makes the memory of some CPU tensors count as a GPU's, and records what is asked of it."""

    def __init__(self, monkeypatch):
        self.current, self.side = LazyStream(), LazyStream()
        self.storages, self.pinned, self.copies = set(), [], 0
        gpu, empty = self, torch.empty

        class Queueing(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                if func.overloadpacket not in (torch.ops.aten.copy_, torch.ops.aten.fill_):
                    return func(*args, **kwargs or {})
                gpu.copies += 1
                gpu.side.ops.append(lambda: func(*args, **kwargs or {}))
                return args[0]

        def allocate(*args, pin_memory=False, **options):
            if options.get("device") == torch.device("cuda", 0):
                return self.own(empty(*args, **options | {"device": "cpu"}))
            tensor = empty(*args, **options)
            self.pinned += [tensor.nbytes] * pin_memory
            return tensor

        def device(tensor):
            is_ours = tensor.untyped_storage().data_ptr() in self.storages
            return torch.device("cuda", 0) if is_ours else torch.device("cpu")

        monkeypatch.setattr(staging, "_device", device)
        monkeypatch.setattr(staging, "_side_stream", lambda device: self.side)
        monkeypatch.setattr(staging, "GPU_BUFFER_BYTES", BUFFER_BYTES)
        monkeypatch.setattr(torch, "empty", allocate)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.current)
        monkeypatch.setattr(torch.cuda, "stream", lambda stream: Queueing())

    def own(self, tensor):
        self.storages.add(tensor.untyped_storage().data_ptr())
        self.side.ops.append(lambda: tensor)  # keeps it alive, so that its address stays its own
        return tensor

    def is_idle(self):
        return self.side.done == len(self.side.ops)
