"""Recognises an out-of-memory error of any back end, without importing torch."""

from __future__ import annotations

import errno

# Lower case. cuDNN's CUDNN_STATUS_NOT_SUPPORTED is left out: it can mean a workspace that did not fit,
# but it is also what an unsupported layout raises.
_MESSAGES = (
    "cuda out of memory",
    "hip out of memory",
    "xpu out of memory",
    "mps backend out of memory",
    "error: out of memory",  # the CUDA and HIP runtimes and drivers
    "would exceed allowed memory",  # cudaMallocAsync
    "_status_alloc_failed",  # cuBLAS, cuDNN, cuSOLVER, cuSPARSE
    "cufft_alloc_failed",
    "invalid buffer size:",  # MPS, for one buffer over Metal's maximum
    "defaultcpuallocator: can't allocate memory",
    "defaultcpuallocator: not enough memory",
    "std::bad_alloc",
    "cannot allocate memory",  # ENOMEM, as from a failed mmap
)
_DESCRIPTOR_MESSAGES = ("too many open files", "received 0 items of ancdata")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` reports a failed allocation, on the host or on any device."""
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if not isinstance(error, RuntimeError):
        return False
    if any(cls.__name__ == "OutOfMemoryError" for cls in type(error).__mro__):
        return True
    message = str(error).lower()
    return any(text in message for text in _MESSAGES)


def is_out_of_descriptors(error: BaseException) -> bool:
    """torch reports it in its own words, and a DataLoader passes on only the text of a worker's error."""
    causes = (each for each in (error, error.__cause__) if isinstance(each, (OSError, RuntimeError)))
    return any(text in str(each).lower() for each in causes for text in _DESCRIPTOR_MESSAGES)


def is_out_of_shared_memory(error: BaseException) -> bool:
    """Whether `error` reports a DataLoader worker that could not put its batch in /dev/shm."""
    cause = error.__cause__
    texts = [str(each).lower() for each in (error, cause) if isinstance(each, RuntimeError)]
    return any(
        ("dataloader worker" in text and "bus error" in text) or ("</torch_" in text and "no space left" in text)
        for text in texts
    )
