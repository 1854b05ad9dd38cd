"""Peak memory above what a process already holds. It needs Linux and glibc."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path


def peak_megabytes(work: Callable[[], object]) -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or else freed memory would hide what the work needs.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status("VmRSS")
    work()
    return (_status("VmHWM") - before) * 1.024e-3


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
