"""The Triton container's start script, run as the image would run it, against stand-in programs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TWO_L4 = "0, GPU-aaa, NVIDIA L4\n1, GPU-bbb, NVIDIA L4"
PROFILE = {
    "image": {"min": [1, 3], "opt": [8, 3], "max": [16, 3]},
    "x:0": {"min": [1], "opt": [8], "max": [16]},
}

STAND_INS = {
    "nvidia-smi": 'echo "$GPUS"; [ -n "$GPUS" ]',
    "tritonserver": 'printf "%s\\n" "visible=${CUDA_VISIBLE_DEVICES-all}" "$@"',
    "trtexec": """
        echo "&&&& RUNNING TensorRT.trtexec [TensorRT v$TENSORRT] [b7] # trtexec"
        [ "$1" = --help ] && exit 0
        echo "visible=${CUDA_VISIBLE_DEVICES-all} $*" >> "$BUILDS"
        for option; do case $option in --saveEngine=*) echo "engine $$" > "${option#*=}" ;; esac; done
        case $1 in */broken/*) echo "[E] no importer for op Foo"; exit 1 ;; esac
    """,
}


class Container:
    def __init__(self, root):
        self.root = root
        self.repo = root / "models"
        self.repo.mkdir()
        for backend in ("onnxruntime", "tensorrt", "python"):
            (root / "backends" / backend).mkdir(parents=True)
        (root / "bin").mkdir()
        for name, script in STAND_INS.items():
            (root / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (root / "bin" / name).chmod(0o755)
        # Only what the Dockerfile copies, so that an import which the image lacks fails here too.
        for line in (ROOT / "docker/triton.Dockerfile").read_text().splitlines():
            if line.startswith("COPY "):
                *sources, folder = line.split()[1:]
                (root / "app" / folder).mkdir(parents=True, exist_ok=True)
                for source in sources:
                    shutil.copy(ROOT / source, root / "app" / folder)

    def add(self, name, config, files=("model.onnx",)):
        folder = self.repo / name / "1"
        folder.mkdir(parents=True)
        if config is not None:
            (folder.parent / "config.pbtxt").write_text(config)
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(json.dumps(PROFILE) if file == "profile.json" else file)
        return folder

    def add_tensorrt(self, name):
        return self.add(
            name, 'backend: "tensorrt"', ("model.onnx/model.onnx", "model.onnx/model.data", "profile.json")
        )

    def start(self, *options, **variables):
        environment = {"PATH": self.root / "bin", "BUILDS": self.root / "builds"}
        environment |= {"GPUS": TWO_L4, "TENSORRT": "110201", **variables}
        folders = [f"--model-repository={self.repo}", f"--backend-directory={self.root / 'backends'}"]
        command = [sys.executable, "-S", self.root / "app/start_triton.py", *folders, *options]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    @property
    def builds(self):
        log = self.root / "builds"
        return log.read_text().splitlines() if log.exists() else []


@pytest.fixture
def container(tmp_path):
    container = Container(tmp_path)
    container.add("net", 'name: "net"\nbackend: "onnxruntime"')
    return container


def loaded(run):
    assert run.returncode == 0, run.stderr
    return [line.removeprefix("--load-model=") for line in run.stdout.split() if "--load-model" in line]


def refusal(run):
    assert (run.returncode, run.stdout) == (2, "")
    assert "Traceback" not in run.stderr
    return run.stderr


def test_triton_starts_in_explicit_control_with_the_extra_options(container):
    run = container.start("--log-verbose=1")
    assert run.stdout.split() == [
        "visible=all",
        f"--model-repository={container.repo}",
        f"--backend-directory={container.root / 'backends'}",
        "--model-control-mode=explicit",
        "--load-model=net",
        "--log-verbose=1",
    ]


def test_the_torch_runtime_is_never_loaded(container):
    container.add("net_torch_fp16", 'backend: "torch"')
    run = container.start()
    assert loaded(run) == ["net"]
    assert "leaving out net_torch_fp16: only the embedded server" in run.stderr


def test_without_a_gpu_nothing_that_needs_one_is_built_or_loaded(container):
    container.add_tensorrt("fast")
    container.add("pinned", 'backend: "onnxruntime" instance_group [{ kind: KIND_GPU }]')
    container.add("chain", 'platform: "ensemble" ensemble_scheduling { step [{ model_name: "fast" }] }', ())
    run = container.start(FLEETMARK_GPUS="none", GPUS="")
    assert loaded(run) == ["net"]
    assert container.builds == []
    assert "leaving out chain: fast needs a GPU" in run.stderr


def test_models_from_elsewhere_are_recognised(container):
    container.add("no_config", None)
    container.add("by_platform", "# backend: \"torch\"\nplatform: 'onnxruntime_onnx'")
    container.add(
        "quoting", 'backend: "python" parameters { value { string_value: "backend: \\"torch\\"" } }'
    )
    container.add("prebuilt", 'platform: "tensorrt_plan"', ("model.plan",))
    container.add("chain", 'platform: "ensemble" ensemble_scheduling { step [{ model_name: "net" }] }', ())
    container.add("loop", 'platform: "ensemble" ensemble_scheduling { step [{ model_name: "loop" }] }', ())
    container.add("tf", 'platform: "tensorflow_savedmodel"')
    container.add(".staging", 'backend: "onnxruntime"')
    (container.repo / "empty").mkdir()
    assert loaded(container.start()) == ["by_platform", "chain", "net", "no_config", "prebuilt", "quoting"]
    assert container.builds == []


def test_a_missing_gpu_is_an_error_and_not_a_fallback(container):
    assert "compose.cpu.yaml" in refusal(container.start(GPUS=""))


def test_named_gpus_are_all_that_trtexec_and_triton_see(container):
    container.add_tensorrt("fast")
    run = container.start(FLEETMARK_GPUS="2,GPU-aaa", GPUS=TWO_L4 + "\n2, GPU-ccc, NVIDIA L4")
    assert run.stdout.split()[0] == container.builds[0].split()[0] == "visible=GPU-ccc,GPU-aaa"


def test_an_unknown_gpu_lists_those_present(container):
    assert "1 or GPU-bbb (NVIDIA L4)" in refusal(container.start(FLEETMARK_GPUS="5"))


def test_an_engine_is_not_built_for_mixed_gpus(container):
    container.add_tensorrt("fast")
    run = container.start(GPUS="0, GPU-aaa, NVIDIA L4\n1, GPU-bbb, NVIDIA H200")
    assert loaded(run) == ["net"]
    assert "NVIDIA H200 and NVIDIA L4. Choose with FLEETMARK_GPUS" in run.stderr


def test_only_the_named_models_are_built_and_loaded(container):
    container.add_tensorrt("fast")
    container.add_tensorrt("other")
    assert loaded(container.start(FLEETMARK_MODELS="fast, net")) == ["fast", "net"]
    assert len(container.builds) == 1


def test_a_named_model_must_exist_and_be_able_to_run(container):
    container.add("net_torch_fp16", 'backend: "torch"')
    assert "Did you mean net?" in refusal(container.start(FLEETMARK_MODELS="nett"))
    assert "cannot serve net_torch_fp16" in refusal(container.start(FLEETMARK_MODELS="net_torch_fp16"))


def test_an_empty_repository_says_to_export(container):
    shutil.rmtree(container.repo / "net")
    assert "make export" in refusal(container.start())


def test_an_engine_is_built_once_with_its_profile_and_recorded(container):
    folder = container.add_tensorrt("fast")
    assert loaded(container.start()) == loaded(container.start()) == ["fast", "net"]

    (build,) = container.builds
    assert build.split()[4:] == [
        "--stronglyTyped",
        "--noTF32",
        "--skipInference",
        "--minShapes='image':1x3,'x:0':1",
        "--optShapes='image':8x3,'x:0':8",
        "--maxShapes='image':16x3,'x:0':16",
    ]
    assert f"--onnx={folder / 'model.onnx/model.onnx'} " in build
    assert f"--timingCacheFile={container.repo}/.tensorrt-" in build
    record = json.loads((folder / "engine.json").read_text())
    assert (record["tool"], record["target"]["tensorrt"], record["target"]["gpu"]) == (
        "trtexec",
        "11.2.1.7",
        "NVIDIA L4",
    )


@pytest.mark.parametrize(
    ("variables", "file", "content", "reason"),
    [
        ({"TENSORRT": "101601"}, None, None, "is for TensorRT 11.2.1.7, and this is 10.16.1.7"),
        ({"GPUS": "0, GPU-h, NVIDIA H200"}, None, None, "is for NVIDIA L4, and this GPU is NVIDIA H200"),
        ({}, "model.onnx/model.onnx", "new", "graph or profile changed"),
        ({}, "model.onnx/model.data", "new", "graph or profile changed"),
        ({}, "profile.json", "{}", "graph or profile changed"),
        ({}, "model.plan", "cut short", "not the file that was built"),
        ({}, "engine.json", "{", "nothing records"),
    ],
)
def test_a_stale_engine_is_rebuilt_with_the_reason(container, variables, file, content, reason):
    folder = container.add_tensorrt("fast")
    container.start()
    if file:
        (folder / file).write_text(content)
    run = container.start(**variables)
    assert loaded(run) == ["fast", "net"]
    assert reason in run.stderr
    assert len(container.builds) == 2


def test_a_stale_engine_that_cannot_be_rebuilt_is_refused_and_the_rest_are_served(container):
    folder = container.add_tensorrt("broken")
    (folder / "model.plan").write_text("old")
    run = container.start()
    assert loaded(run) == ["net"]
    assert "no importer for op Foo" in run.stderr
    assert [path.read_text() for path in folder.glob("model.plan*")] == ["old"]
