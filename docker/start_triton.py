"""The Triton container's command: picks the GPUs, builds stale engines, and starts Triton on what can run.

One model that fails to load ends Triton, so it runs in explicit model control and is told what to load.
Options that this script does not know go to tritonserver. The image has no packages of ours, so this
file and what it imports keep to the standard library.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from exporters.errors import ExportError
from exporters.tensorrt.engine import ensure_engine, is_buildable
from exporters.tensorrt.trtexec import Trtexec
from loadgen.errors import EXIT_NOTHING_DONE, FleetmarkError, did_you_mean

# For a model whose config names no backend, or that has no config.
BACKEND_OF_PLATFORM = {
    "ensemble": "ensemble",
    "onnxruntime_onnx": "onnxruntime",
    "pytorch_libtorch": "pytorch",
    "tensorrt_plan": "tensorrt",
    "torch_aoti": "pytorch",
}
BACKEND_OF_FILE = {
    "model.plan": "tensorrt",
    "model.onnx": "onnxruntime",
    "model.pt": "pytorch",
    "model.py": "python",
    "model.xml": "openvino",
}


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str


@dataclass(frozen=True)
class Model:
    name: str
    newest_version: Path | None
    backend: str | None
    needs_gpu: bool
    steps: tuple[str, ...]  # the models of an ensemble


def main() -> NoReturn:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model-repository", type=Path, default="/models")
    parser.add_argument("--backend-directory", type=Path, default="/opt/tritonserver/backends")
    args, triton_options = parser.parse_known_args()

    gpus = choose_gpus(_listed("FLEETMARK_GPUS"))
    # Both trtexec and Triton see just these. UUIDs, because CUDA and nvidia-smi may number GPUs differently.
    if _listed("FLEETMARK_GPUS") not in ([], ["all"]):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in gpus)
    names = choose_models(args.model_repository, _listed("FLEETMARK_MODELS"), args.backend_directory, gpus)

    devices = ", ".join(f"GPU {gpu.index} ({gpu.name})" for gpu in gpus) or "the CPU"
    _say(f"serving {', '.join(names)} on {devices}")
    command = [
        "tritonserver",
        f"--model-repository={args.model_repository}",
        f"--backend-directory={args.backend_directory}",
        "--model-control-mode=explicit",
        *(f"--load-model={name}" for name in names),
        *triton_options,
    ]
    os.execvp(command[0], command)


def choose_gpus(wanted: list[str]) -> list[Gpu]:
    if wanted == ["none"]:
        return []
    present = _present_gpus()
    if wanted in ([], ["all"]):
        return present
    known = {key: gpu for gpu in present for key in (gpu.index, gpu.uuid)}
    for key in wanted:
        if key not in known:
            choices = "; ".join(f"{gpu.index} or {gpu.uuid} ({gpu.name})" for gpu in present)
            raise FleetmarkError(f"FLEETMARK_GPUS names {key!r}, but the GPUs are: {choices}.")
    return list(dict.fromkeys(known[key] for key in wanted))


def _present_gpus() -> list[Gpu]:
    problem = "nvidia-smi is missing"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
        run = subprocess.run(query, capture_output=True, text=True)
        if run.returncode == 0 and run.stdout.strip():
            return [Gpu(*line.split(", ", 2)) for line in run.stdout.strip().splitlines()]
        problem = f"nvidia-smi says: {(run.stdout + run.stderr).strip() or 'nothing'}"
    # Triton would fall back to the CPU in silence, and its figures would pass for the GPU's.
    raise FleetmarkError(
        f"the container sees no GPU ({problem}). Check the NVIDIA Container Toolkit, or serve on the CPU: "
        "docker compose -f compose.yaml -f compose.cpu.yaml up"
    )


def choose_models(repo: Path, wanted: list[str], backends: Path, gpus: list[Gpu]) -> list[str]:
    """Name the models to load, with their engines built. One asked for by name must be able to run."""
    models = {path.name: read_model(path) for path in sorted(repo.glob("[!.]*")) if path.is_dir()}
    for name in wanted:
        if name not in models:
            raise FleetmarkError(
                f"FLEETMARK_MODELS names {name!r}, but the models are: {', '.join(models) or 'none'}."
                + did_you_mean(name, models)
            )

    def prepare(name: str, ensembles: tuple[str, ...] = ()) -> None:
        if name not in models or name in ensembles:
            raise FleetmarkError(f"its step {name} is missing from the repository, or contains itself")
        _prepare(models[name], backends, gpus)
        for step in models[name].steps:
            prepare(step, (*ensembles, name))

    chosen = []
    for name in dict.fromkeys(wanted or models):
        try:
            prepare(name)
            chosen.append(name)
        except (FleetmarkError, ExportError) as error:
            if wanted:
                raise FleetmarkError(f"cannot serve {name}: {error}") from error
            _say(f"leaving out {name}: {error}")
    if not chosen:
        raise FleetmarkError("the repository holds no model that this container can run. Run: make export")
    return chosen


def read_model(folder: Path) -> Model:
    """Pick a few fields out of config.pbtxt. Triton's protobuf is not in the image."""
    path = folder / "config.pbtxt"
    text = path.read_text(errors="replace") if path.is_file() else ""
    string = r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
    # Matching strings and comments whole keeps what is inside them from being read as a field.
    tokens = re.findall(rf"(\w+)\s*:\s*(?:{string}|(\w+))|{string}|#.*", text)
    pairs = [(key, quoted[1:-1] or word) for key, quoted, word, _ in tokens]
    fields = dict(pairs)

    versions = [path for path in folder.iterdir() if path.is_dir() and path.name.isdecimal()]
    newest = max(versions, key=lambda path: int(path.name), default=None)
    by_file = (backend for file, backend in BACKEND_OF_FILE.items() if newest and (newest / file).exists())
    platform = fields.get("platform", "")
    backend = fields.get("backend") or BACKEND_OF_PLATFORM.get(platform, platform) or next(by_file, None)
    return Model(
        name=folder.name,
        newest_version=newest,
        backend=backend,
        needs_gpu=backend == "tensorrt" or ("kind", "KIND_GPU") in pairs,
        steps=tuple(value for key, value in pairs if key == "model_name"),
    )


def _prepare(model: Model, backends: Path, gpus: list[Gpu]) -> None:
    """Make a model ready to load, or raise with the reason why it cannot run here."""
    if model.newest_version is None or model.backend is None:
        raise FleetmarkError(f"{model.name} has no version folder, or names no backend")
    if model.backend == "torch":
        raise FleetmarkError("only the embedded server has the torch runtime. Use: fleetmark serve")
    own_library = any(model.newest_version.parent.rglob(f"libtriton_{model.backend}.so"))
    if model.backend != "ensemble" and not (backends / model.backend).is_dir() and not own_library:
        raise FleetmarkError(f"this image has no {model.backend} backend")
    if model.needs_gpu and not gpus:
        raise FleetmarkError(f"{model.name} needs a GPU")
    if model.backend == "tensorrt" and is_buildable(model.newest_version):
        kinds = sorted({gpu.name for gpu in gpus})
        if len(kinds) > 1:
            raise FleetmarkError(
                f"an engine runs on one kind of GPU, and these are {' and '.join(kinds)}. "
                "Choose with FLEETMARK_GPUS."
            )
        ensure_engine(model.newest_version, Trtexec(gpu=kinds[0]))


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _say(message: str) -> None:
    print(f"fleetmark: {message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        main()
    except FleetmarkError as error:
        _say(str(error))
        sys.exit(EXIT_NOTHING_DONE)
