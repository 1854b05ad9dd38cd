"""How much of the host's memory this process may use."""

import contextlib
import math
import os
from pathlib import Path

# By the controllers that /proc/self/cgroup lists: version 2 has none, and version 1 "memory".
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def host_memory(root: Path = Path("/")) -> float:
    """The machine's memory in bytes, or the least limit of the containers around this process."""
    if not hasattr(os, "sysconf"):
        return math.inf
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents) if controllers in _LIMIT_FILES else ():
            file = root / "sys/fs/cgroup" / controllers / level / _LIMIT_FILES[controllers]
            with contextlib.suppress(OSError, ValueError):  # No such level, or "max".
                limits.append(int(file.read_text()))
    return min(limits)
