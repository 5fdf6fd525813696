#!/bin/sh
# Runs a command with this checkout's Fleetmark and the bundle's packages, on a host with no network:
#   dist/bundle/run fleetmark run scenarios/gpu.toml
# It installs nothing. The bundle is unpacked once into the user's cache, and python3 must have PyTorch.
set -eu
[ $# -gt 0 ] || { echo "usage: $0 COMMAND..." >&2; exit 2; }
bundle=$(cd "$(dirname "$0")" && pwd)
packed_for=$(cat "$bundle/python-version")
found=$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
if [ "$found" != "$packed_for" ]; then
    echo "The bundle is for Python $packed_for, but python3 is $found." \
        "Pack it with: make bundle BUNDLE_FLAGS=--python=$found" >&2
    exit 2
fi

home=${XDG_CACHE_HOME:-$HOME/.cache}/fleetmark/bundle-$(cat "$bundle"/*.tar.xz | cksum | cut -d' ' -f1)
if [ ! -d "$home" ]; then
    mkdir -p "$(dirname "$home")"
    draft=$(mktemp -d "$home.XXXXXX")
    trap 'rm -rf "$draft"' EXIT
    jobs=
    for archive in "$bundle"/*.tar.xz; do
        python3 -W ignore -m tarfile -e "$archive" "$draft/$(basename "$archive" .tar.xz)" &
        jobs="$jobs $!"
    done
    for job in $jobs; do wait "$job"; done
    mkdir "$draft/bin"
    for module in fleetmark locust; do
        printf '#!/bin/sh\nexec python3 -m %s "$@"\n' $module > "$draft/bin/$module"
    done
    if [ -d "$draft/perf_analyzer" ]; then
        program=$(cd "$draft" && find perf_analyzer -type f -name perf_analyzer -size +1M)
        ln -s "../$program" "$draft/bin/perf_analyzer"
    fi
    chmod +x "$draft"/bin/*
    mv -T "$draft" "$home" || [ -d "$home" ]
    rm -rf "$draft"
fi

export PATH="$home/bin:$PATH"
export PYTHONPATH="${bundle%/*/*}:$home/packages${PYTHONPATH:+:$PYTHONPATH}"
export FLEETMARK_TRITON="$home/triton/pytriton/tritonserver/bin/tritonserver"
export HF_HUB_OFFLINE=1
exec "$@"
