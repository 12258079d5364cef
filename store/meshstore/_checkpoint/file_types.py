"""Recognises valid files of other kinds, so that they are not reported as damaged."""

from meshstore_core.errors import CheckpointError
from meshstore_core.storage import Location

from .files import damaged, unsupported

_CONVERT = "Convert it to safetensors with the tool that wrote it."
_UNPACK = "Unpack it first."
_BY_START = {
    b"GGUF": ("a GGUF file", _CONVERT),
    b"\x89HDF": ("an HDF5 file", _CONVERT),
    b"\x93NUMPY": ("a NumPy file", _CONVERT),
    b"\x1f\x8b": ("a gzip file", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("a Zstandard file", _UNPACK),
    b"\xfd7zXZ": ("an xz file", _UNPACK),
    b"BZh": ("a bzip2 file", _UNPACK),
}
# These have no mark at their start.
_BY_SUFFIX = {
    ".msgpack": ("a Flax file", _CONVERT),
    ".onnx": ("an ONNX file", _CONVERT),
    ".tflite": ("a TensorFlow Lite file", _CONVERT),
    ".nemo": ("a NeMo archive", _UNPACK),
    ".tar": ("a tar archive", _UNPACK),
}


def check_file_type(file: Location, start: bytes) -> None:
    """Raise if a file that is not what a reader expected is something else that we know."""
    if start.startswith(b"version "):
        raise damaged(file, "it is a Git LFS pointer, and `git lfs pull` fetches its data")
    if start.startswith(b"PK\x03\x04"):
        raise CheckpointError(
            f"{file} is a zip archive, as torch.save writes. If it is one of those, rename it to "
            "end in .pt."
        )
    for mark, (what, advice) in _BY_START.items():
        if start.startswith(mark):
            raise unsupported(file, what, advice)
    if file.suffix in _BY_SUFFIX:
        raise unsupported(file, *_BY_SUFFIX[file.suffix])
