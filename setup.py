"""Builds the Cython modules. The io_uring backend is left out where liburing cannot be linked.

PLAST_URING_BUILD=uring makes that an error, and PLAST_URING_BUILD=mmap leaves it out in any case.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ENGINE = "plast_uring/engine"
URING = Path(ENGINE, "_uring.pyx")
# Cython's code for memoryviews goes into this one module. A copy in each would be most of the build's time and size.
SHARED = "plast_uring._cyutility"
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
    "auto_pickle": False,
}
# Static first, so that a wheel needs only libc. That link fails where the archive was built without -fPIC.
LINK_CHOICES = (["-l:liburing.a", "-Wl,--exclude-libs,ALL"], ["-luring"])
PROBE = """
#include "uring_compat.h"
int probe(struct io_uring *ring) { return io_uring_queue_init(1, ring, 0) + io_uring_ring_dontfork(ring); }
"""


def find_liburing() -> list[str] | None:
    """Return the linker arguments with which liburing goes into a shared object."""
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    flags = [word for name in ("CPPFLAGS", "CFLAGS", "LDFLAGS") for word in shlex.split(os.environ.get(name, ""))]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text(PROBE)
        command = [*compiler, *flags, "-D_GNU_SOURCE", f"-I{ENGINE}", "-shared", "-fPIC", str(source)]
        for link in LINK_CHOICES:
            try:
                done = subprocess.run([*command, "-o", f"{folder}/probe.so", *link], capture_output=True)
            except FileNotFoundError:
                return None
            if done.returncode == 0:
                return link
    return None


def extensions() -> list[Extension]:
    wanted = os.environ.get("PLAST_URING_BUILD", "auto")
    if wanted not in ("auto", "uring", "mmap"):
        sys.exit(f"PLAST_URING_BUILD must be auto, uring or mmap, not {wanted!r}")
    link = None if wanted == "mmap" else find_liburing()
    if link is None and wanted == "uring":
        sys.exit("PLAST_URING_BUILD=uring, but liburing cannot be linked: install liburing-dev 2.1 or newer")
    if link is None:
        print("plast_uring: building with the mmap backend alone; io_uring needs liburing-dev", file=sys.stderr)
    flags = ["-g0"] if "-O0" in os.environ.get("CFLAGS", "").split() else ["-O3", "-g0"]
    return [Extension(SHARED, [], extra_compile_args=flags)] + [
        Extension(
            ".".join(source.with_suffix("").parts),
            [str(source)],
            include_dirs=[str(source.parent), "plast_uring"],
            depends=[str(header) for header in Path("plast_uring").rglob("*.h")],
            define_macros=[("_GNU_SOURCE", "1")],
            extra_compile_args=flags,
            extra_link_args=link if source == URING else [],
        )
        for source in sorted(Path("plast_uring").rglob("*.pyx"))
        if source != URING or link is not None
    ]


class Build(build_ext):  # type: ignore[misc]
    """Runs Cython only when there is something to compile, and not for an sdist or for metadata."""

    def run(self) -> None:
        translated = cythonize(
            self.extensions, build_dir="build", compiler_directives=DIRECTIVES, shared_utility_qualified_name=SHARED
        )
        by_name = {extension.name: extension for extension in translated}
        for extension in self.extensions:
            extension.sources = by_name[extension.name].sources
        for earlier in Path(self.build_lib, "plast_uring").rglob("*.so"):  # all that lies here goes into the wheel
            if ".".join([*earlier.parent.relative_to(self.build_lib).parts, earlier.name.split(".")[0]]) not in by_name:
                earlier.unlink()
        super().run()


if sys.platform != "linux" or sys.byteorder != "little":
    sys.exit("plast_uring runs on little-endian Linux only")

setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": Build},
    options={"build_ext": {"parallel": min(os.cpu_count() or 1, 8)}},
)
