"""Configuration of the C allocator for short-lived tensors."""

import ctypes
import platform


def configure_allocator() -> None:
    """Make glibc reuse freed memory. By default it unmaps each large tensor, and the next one causes page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, megabytes in ((trim_threshold, 512), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
