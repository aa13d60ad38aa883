"""Work on large tensors a piece at a time. Nothing here needs a monitor."""

from leakcb.chunking.apply import chunked_apply
from leakcb.chunking.backward import chunked_backward
from leakcb.chunking.freeing import release
from leakcb.chunking.rows import iter_rows

__all__ = ["chunked_apply", "chunked_backward", "iter_rows", "release"]
