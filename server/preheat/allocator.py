"""Has glibc give back what large requests have freed. It would keep that in a heap for each thread."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def map_large_blocks() -> None:
    """Then they go back as soon as they are freed. By default the threshold rises to 32 MiB."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


def release_free_pages() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
