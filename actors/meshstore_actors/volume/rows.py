"""Strided copies of a span's rows."""

from meshstore_core.messages.spans import Span
from meshstore_core.regions import Shape
from meshstore_core.strides import packed_strides


def packed(span: Span, window: memoryview) -> memoryview:
    """A span's rows end to end, given the bytes from its first to its last."""
    if not span.shape:
        return window
    import numpy

    gathered = numpy.empty(span.nbytes, "u1").data
    copy_rows(span, gathered, packed_strides(span.shape, span.width), window, span.strides)
    return gathered


def copy_rows(
    span: Span, target: memoryview, target_strides: Shape, source: memoryview, source_strides: Shape
) -> None:
    """NumPy checks that the rows lie inside both buffers."""
    import numpy

    rows = f"V{span.width}"
    numpy.copyto(
        numpy.ndarray(span.shape, rows, target, 0, target_strides),
        numpy.ndarray(span.shape, rows, source, 0, source_strides),
    )
