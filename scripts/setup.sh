#!/bin/sh
# Creates or updates .venv. Usage: scripts/setup.sh [dev]
# EXTRA=export or EXTRA=gpu overrides the choice made from the hardware, and PYTHON the interpreter.
set -eu
# A CPU build must be named exactly: a range lets pip prefer a newer CUDA build of several GB.
CPU_TORCH=torch==2.13.0

if [ ! -x .venv/bin/pip ]; then
    for python in ${PYTHON:-python3 python3.13 python3.12 python3.11} none; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    if [ "$python" = none ]; then
        echo "Fleetmark needs Python 3.11 or later. Install it, or name it: make PYTHON=/path/to/python3" >&2
        exit 2
    fi
    "$python" -m venv .venv
fi
pip() { .venv/bin/python -m pip --disable-pip-version-check "$@"; }
has() { pip show -q "$1" 2>/dev/null; }

install() {
    # The two builds of ONNX Runtime share their files, so the other one goes first.
    [ "$1" = gpu ] && other=onnxruntime || other=onnxruntime-gpu
    if has $other; then pip uninstall -q -y onnxruntime onnxruntime-gpu; fi
    echo "Installing Fleetmark[$1${2:+,$2}] into .venv" >&2
    pip install -q -e ".[$1${2:+,$2}]"
}

if nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
    if [ -n "${EXTRA:-}" ]; then
        install "$EXTRA" "${1:-}"
    elif ! install gpu "${1:-}"; then
        echo "The gpu extra could not be installed. Going on with the torch runtime, which uses the GPU too." >&2
        install export "${1:-}"
    fi
else
    if [ "$(uname)" = Linux ] && ! has torch; then
        echo "Installing PyTorch for the CPU" >&2
        pip install -q --no-deps --retries 0 --timeout 20 --index-url https://download.pytorch.org/whl/cpu \
            $CPU_TORCH 2>/dev/null || pip install -q $CPU_TORCH
    fi
    install "${EXTRA:-export}" "${1:-}"
fi
