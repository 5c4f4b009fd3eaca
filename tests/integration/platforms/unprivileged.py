"""Runs a command as an ordinary user who may not trace any process: `python unprivileged.py COMMAND...`."""

import ctypes
import errno
import os
import platform
import shutil
import struct
import sys

NOBODY = 65534
TRACING_CALLS = {"x86_64": (101, 310), "aarch64": (117, 270)}  # ptrace and process_vm_readv.
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL_WITH = 0x7FFF0000, 0x00050000


def forbid(calls):
    """As a container's seccomp profile does. Children inherit the filter."""
    steps = [(LOAD_NUMBER, 0, 0, 0)]
    for call in calls:
        steps += [(JUMP_IF_EQUAL, 0, 1, call), (RETURN, 0, 0, FAIL_WITH | errno.EPERM)]
    steps.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    if prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program):
        sys.exit("seccomp refused the filter")


if __name__ == "__main__":
    program = shutil.which(sys.argv[1]) or sys.argv[1]
    forbid(TRACING_CALLS[platform.machine()])
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    os.execv(program, sys.argv[1:])
