#!/bin/sh
# Installs what the build needs and this Debian or Ubuntu machine lacks.
# Arguments: the Python to build for; a file to create once liburing is there, so that make builds again; and any
# further programs that are needed, each named as its package.
python=$1
stamp=$2
shift 2
needed=""
updated=""

has_header() { echo "#include <$1>" | "${CC:-cc}" $CPPFLAGS $CFLAGS -D_GNU_SOURCE -E - >/dev/null 2>&1; }

apt_install() {
    command -v apt-get >/dev/null || return 1
    sudo=""
    [ "$(id -u)" = 0 ] || sudo=sudo
    echo "Installing $*"
    [ -n "$updated" ] || $sudo apt-get update -qq
    updated=yes
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

has_header stdio.h || needed="gcc libc6-dev"
command -v c++ >/dev/null || needed="$needed g++"  # the tests compile the GPU's kernel for the host
for program in "$@"; do
    command -v "$program" >/dev/null || needed="$needed $program"
done
if command -v "$python" >/dev/null; then
    name=$("$python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
    "$python" -c 'import ensurepip' 2>/dev/null || needed="$needed $name-venv"
    [ -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] || needed="$needed $name-dev"
else
    needed="$needed python3 python3-venv python3-dev ca-certificates"
fi
if [ -n "$needed" ] && ! apt_install $needed; then
    echo "The build needs these packages. Install them, then run make again: $needed" >&2
    exit 1
fi

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "plast_uring needs Python 3.11 or newer. Install one, then run: make demo PYTHON=python3.11" >&2
    exit 1
fi

if [ "$PLAST_URING_BUILD" != mmap ] && ! has_header liburing.h && ! apt_install liburing-dev; then
    echo "Going on with the mmap backend alone. For io_uring, install liburing-dev and run make again." >&2
fi
if [ ! -e "$stamp" ] && has_header liburing.h; then
    mkdir -p "$(dirname "$stamp")" && touch "$stamp"
fi
