#!/bin/sh
# Usage: [PYTHON=INTERPRETER] scripts/install.sh EXTRA...
#
# Makes sure that .venv has the Python of .python-version, and tfshard with each EXTRA. The Makefile runs it in the
# root of the clone before every target. It uses no network if .venv is up to date.
set -eu
exec >&2

read -r required_version < .python-version
install_marker=.venv/install-in-progress
uv_directory=.cache/uv
setup_log=.cache/setup.log

# Like pip, trust the certificates of the system, which include those of a company's proxy.
export UV_SYSTEM_CERTS="${UV_SYSTEM_CERTS:-true}"

fail() {
    echo "$1"
    exit 1
}

# Prints the real path of the installation behind the interpreter $1. Fails unless it has the required version.
get_base_prefix() {
    "$1" -I -c 'import os, sys
if "%d.%d" % sys.version_info[:2] != sys.argv[1]: sys.exit(1)
print(os.path.realpath(sys.base_prefix))' "$required_version" 2> /dev/null
}

is_venv_usable() {
    venv_prefix=$(get_base_prefix .venv/bin/python) || return 1
    [ "$venv_prefix" = "${requested_prefix:-$venv_prefix}" ] || return 1
    [ -x .venv/bin/tfshard ] && [ ! -e "$install_marker" ]
}

# Succeeds if each extra was installed after the last change of setup.py.
are_extras_installed() {
    for extra in "$@"; do
        [ -e ".venv/with-$extra" ] && [ ! setup.py -nt ".venv/with-$extra" ] || return 1
    done
}

# Prints the path of uv. If it is not on PATH, installs it into the clone with whichever pip works.
find_uv() {
    command -v uv && return
    if ! "$uv_directory/bin/uv" --version > /dev/null 2>&1; then
        rm -rf "$uv_directory"
        # Inside the clone, pyenv's python3 fails if pyenv lacks the version of .python-version.
        bootstrap_python=${PYTHON:-$(cd / && python3 -c 'import sys; print(sys.executable)' 2> /dev/null)}
        {
            "$bootstrap_python" -m pip install --only-binary :all: --target "$uv_directory" uv ||
                { "$bootstrap_python" -m venv "$uv_directory" && "$uv_directory/bin/pip" install --only-binary :all: uv; }
        } >> "$setup_log" 2>&1 || return 1
    fi
    echo "$uv_directory/bin/uv"
}

# Prints the path of an installed interpreter of the required version. If there is none, uv downloads one.
find_python() {
    "$uv" python find --system "$required_version" ||
        { "$uv" python install --no-bin "$required_version" >&2 && "$uv" python find --system "$required_version"; }
}

# Installs wheels only. promise, a pure Python dependency of TensorFlow Datasets in the test extra, publishes none.
install_packages() {
    "$uv" pip install --quiet --python .venv/bin/python --only-binary :all: --no-binary promise "$@"
}

requested_prefix=
if [ -n "${PYTHON:-}" ]; then
    requested_prefix=$(get_base_prefix "$PYTHON") ||
        fail "PYTHON must be a Python $required_version interpreter, got '$PYTHON'. Omit it, and make finds one."
fi
if is_venv_usable && are_extras_installed "$@"; then
    exit 0
fi

mkdir -p .cache
: > "$setup_log"
uv=$(find_uv) || fail "tfshard is installed with uv, which is not on PATH and which pip could not install \
(see $setup_log). Install uv (https://docs.astral.sh/uv/), and run make again."

if ! is_venv_usable; then
    interpreter=${PYTHON:-$(find_python 2>> "$setup_log")} || fail "tfshard needs Python $required_version, which is \
not installed and could not be downloaded (see $setup_log). Install it (https://www.python.org/downloads/), and run \
make again. If it is not on PATH, add PYTHON=/path/to/python$required_version."
    # PYTHON may be the interpreter of the .venv that is about to be deleted.
    interpreter=$("$interpreter" -I -c 'import os, sys; print(os.path.realpath(sys.executable))')
    if [ -e .venv ]; then
        echo "Replacing .venv, which has another interpreter or is incomplete."
    fi
    rm -rf .venv
    "$uv" venv --quiet --no-project --python "$interpreter" .venv
fi

requirement=".[$(echo "$@" | tr ' ' ,)]"
echo "Installing tfshard${requirement#.} into .venv."
# Resolve first, so that a missing network leaves a working .venv as it is.
install_packages --dry-run --editable "$requirement" pip
touch "$install_marker"
install_packages --compile-bytecode --editable "$requirement" pip
rm "$install_marker"
for extra in "$@"; do
    touch ".venv/with-$extra"
done
