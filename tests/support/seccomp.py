"""A real seccomp filter, as a container runtime installs it. For a child process: it cannot be taken off."""

import ctypes
import struct

IO_URING_SETUP, IO_URING_ENTER = 425, 426
KILL = 0x80000000


def fail_with(errno):
    return 0x00050000 | errno


def block(syscall, action):
    load_number, jump_if_equal, give, allow = 0x20, 0x15, 0x06, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, syscall), (give, 0, 0, action), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    assert prctl(no_new_privileges, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(filter_mode), program, zero, zero) == 0
