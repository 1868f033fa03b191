"""Uses Linux's Landlock to block writes by compiled code, which the overlay cannot redirect."""

import ctypes
import os
import struct
import sys

# System call numbers, which are the same on every architecture.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
NO_NEW_PRIVILEGES = 38
ASK_VERSION, PATH_BENEATH = 1, 1
# Access rights from linux/landlock.h: write to a file, and remove or create any kind of entry.
CHANGES = 0b1_1111_1111_0010
CHANGES_SINCE_VERSION = {2: 1 << 13, 3: 1 << 14}  # Move between folders; truncate.


def forbid_writing_outside(folders: list[str]) -> bool:
    """Restrict this thread and everything that it starts. Return False if that is unsupported."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    version = libc.syscall(CREATE_RULESET, None, ctypes.c_size_t(0), ASK_VERSION)
    if version < 2:  # Version 1 forbids every move from one folder to another.
        return False
    changes = CHANGES + sum(bit for since, bit in CHANGES_SINCE_VERSION.items() if version >= since)
    ruleset = libc.syscall(CREATE_RULESET, struct.pack("=Q", changes), ctypes.c_size_t(8), 0)
    for name in folders:
        folder = os.open(name, os.O_PATH)
        libc.syscall(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", changes, folder), 0)
        os.close(folder)
    libc.prctl(NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_done: bool = libc.syscall(RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return is_done
