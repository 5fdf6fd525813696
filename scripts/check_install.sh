#!/usr/bin/env bash
# Installs the committed Fleetmark as a user would, outside the checkout, and has it do its job.
#   scripts/check_install.sh [PYTHON...]      default: python3.11 python3.12 python3.13
# Each Python takes several minutes and, with a CUDA build of PyTorch, 7 GB under TMPDIR until it is done.
# TORCH=torch==2.13.0 names the PyTorch to install.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
[ $# -gt 0 ] || set -- python3.11 python3.12 python3.13
work=$(mktemp -d)
log=$work/log
server=
SHORT=(--batch-sizes 1 --duration 3 --percentile 50)
unset PYTHONPATH

finish() {
    [ $? = 0 ] || { echo FAILED; tail -n 30 "$log"; }
    [ -z "$server" ] || { kill "$server" && wait "$server"; } || true
    rm -rf "$work"
}
trap finish EXIT

# step WHAT COMMAND...
step() {
    printf '  %-64s' "$1"
    local began=$SECONDS
    "${@:2}" >"$log" 2>&1
    echo "ok, $((SECONDS - began)) s$(sed -n 's/^figure://p' "$log" | paste -sd "")"
}

install() {
    python -m pip uninstall -q -y fleetmark
    python -m pip install -q "$@"
    python -m pip check
}

help_is_quick() {
    python - <<'PYTHON'
import subprocess, timeit
best_s = min(timeit.repeat(lambda: subprocess.check_output(["fleetmark", "--help"]), number=1, repeat=10))
print(f"figure: (best of 10: {best_s:.3f} s)")
assert best_s < 0.5
PYTHON
}

# measures POINTS COMMAND...: a busy machine may make a point invalid, which is no fault of the installation.
measures() {
    rm -rf results
    "${@:2}" || [ $? = 1 ]
    python -P - "$1" <<'PYTHON'
import sys
from pathlib import Path
from fleetmark import api
(folder,) = Path("results").iterdir()
points = api.points(folder)
assert len(points) == int(sys.argv[1]) and points["queries"].min() > 0 and points["errors"].sum() == 0, points
assert (folder / "report.html").exists()
print(f"figure: ({(points['verdict'] == 'valid').sum()} of {len(points)} points valid)")
PYTHON
}

# Each run starts in a new folder, and so exports its model too.
in_new_folder() {
    cd "$(mktemp -d "$work/user.XXXXXX")"
    "$@"
}

beside_own_packages() {
    for package in exporters loadgen; do
        mkdir $package
        echo "raise SystemExit('the user\'s own $package was imported')" >$package/__init__.py
    done
    "$@"
}

measures_remote_without_torch() {
    python -c 'import importlib.util, sys; sys.exit(bool(importlib.util.find_spec("torch")))'
    mkdir -p served/echo/1
    echo 'backend: "python" max_batch_size: 8
        input { name: "x" data_type: TYPE_FP32 dims: 4 } output { name: "y" data_type: TYPE_FP32 dims: 4 }' \
        >served/echo/config.pbtxt
    cat >served/echo/1/model.py <<'PYTHON'
import numpy as np
import triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        arrays = [np.from_dlpack(request.inputs()[0]).copy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", array)]) for array in arrays]
PYTHON
    fleetmark serve --repo served --http-port 0 --grpc-port 0 --metrics-port 0 >urls &
    server=$!
    until grep -qs metrics urls; do kill -0 "$server"; sleep 0.5; done
    for protocol in HTTP gRPC; do
        measures 2 fleetmark run quick "${SHORT[@]}" --model echo --url "$(awk "/$protocol/ {print \$2}" urls)"
    done
    kill "$server"
    wait "$server" || true
    server=
}

says_what_to_install() {
    fleetmark doctor | tee advice
    grep -q 'pip install .*torch' advice
    fleetmark run 2>&1 | tee advice || true
    grep -q 'pip install .*torch' advice
}

build_wheel() {
    git clone -q "$checkout" "$work/clone"
    "$1" -m pip wheel -q --no-deps --wheel-dir "$work" "$work/clone"
}

cd "$work"
step "build the wheel of $(git -C "$checkout" rev-parse --short HEAD)" build_wheel "$1"
wheel=$(echo "$work"/fleetmark-*.whl)
path=$PATH
for python in "$@"; do
    PATH=$path
    "$python" --version
    "$python" -m venv "$work/env"
    PATH=$work/env/bin:$path
    step "wheel: install, pip check" install "$wheel"
    step "  --help in under 0.5 s" help_is_quick
    step "  measure a running server without torch" in_new_folder measures_remote_without_torch
    step "  doctor and run say what to install" in_new_folder says_what_to_install
    step "wheel[export]: install, pip check" install "${wheel}[export]" ${TORCH:+"$TORCH"}
    step "  fleetmark run" in_new_folder measures 4 fleetmark run
    step "  fleetmark run quick, beside a user's packages" \
        in_new_folder beside_own_packages measures 2 fleetmark run quick "${SHORT[@]}"
    step "git URL[export]: install, pip check" install "fleetmark[export] @ git+file://localhost$work/clone"
    step "  --help in under 0.5 s" help_is_quick
    step "  python -m fleetmark run quick, beside a user's packages" \
        in_new_folder beside_own_packages measures 2 python -m fleetmark run quick "${SHORT[@]}"
    cd "$work"
    rm -rf env user.*
done
