"""What to install when an import fails. Fleetmark is on no package index, so advice names its requirements."""

import re
import shlex
import shutil
import sys
import tomllib
import traceback
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
OUR_PACKAGES = ("exporters", "fleetmark", "loadgen")
BASE = ""
_PACKAGE_OF_MODULE = {"PIL": "pillow", "grpc": "grpcio", "google": "protobuf", "zmq": "pyzmq"}


def pip(verb: str, *arguments: str) -> str:
    """Spell a pip command for this very environment, which need not be the one on PATH."""
    if find_spec("pip") is None and shutil.which("uv"):
        command = ["uv", "pip", verb, "--python", sys.executable]
    else:
        command = [sys.executable, "-m", "pip", verb]
    return shlex.join([*command, *arguments])


def requirements(extra: str) -> dict[str, str]:
    """Map each package of an extra, or of BASE, to its requirement."""
    if PYPROJECT.exists():  # a checkout, which the offline bundle runs without installing it
        project = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]
        lines = project["optional-dependencies"][extra] if extra else project["dependencies"]
    else:
        parts = [line.partition(";") for line in metadata.requires("fleetmark") or ()]
        lines = [line for line, _, marker in parts if re.findall(r"extra == .(\w+)|^$", marker) == [extra]]
    return {re.split(r"[^\w-]", line)[0]: line.strip() for line in lines}


def is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))


def install_hint(module: str) -> str:
    """Say how to install a missing module, with whatever else its extra lacks."""
    package = _package_of(module)
    base, export, gpu = map(requirements, (BASE, "export", "gpu"))
    if package in export:
        # The two builds of ONNX Runtime overwrite each other, so a GPU host gets the GPU's from the start.
        if is_installed("onnxruntime-gpu") or (
            shutil.which("nvidia-smi") and not is_installed("onnxruntime")
        ):
            export["onnxruntime"] = gpu["onnxruntime-gpu"]
        absent = [line for name, line in export.items() if find_spec(name.replace("-", "_")) is None]
        origin, wanted = ", which comes with the `export` extra", absent or [export[package]]
    elif package in base:
        origin, wanted = "", [base[package]]
    elif package in gpu:
        origin, wanted = ", which comes with the `gpu` extra", [gpu[package]]
    else:  # Given what is installed, pip adds whatever that depends on.
        origin = ", which another package depends on"
        wanted = [line for name, line in (base | export).items() if is_installed(name)]
    return f"this needs {package}{origin}. Run: {pip('install', *wanted)}"


def onnx_gpu_hint() -> str:
    """Say how to end up with the CUDA build of ONNX Runtime alone."""
    install = pip("install", requirements("gpu")["onnxruntime-gpu"])
    present = list(filter(is_installed, ("onnxruntime", "onnxruntime-gpu")))
    return f"Run: {pip('uninstall', '-y', *present)} && {install}" if present else f"Run: {install}"


def import_hint(error: BaseException) -> str | None:
    """Say how to mend the package whose import raised this. None: it is not an import's fault."""
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        if error.name in sys.stdlib_module_names:
            return f"this needs Python's {error.name} module, which this Python or this system lacks."
        return install_hint(error.name)
    # The innermost of the modules that were being imported is the broken one.
    importing = [
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "<module>"
    ]
    if isinstance(error, ImportError) and error.name and error.path is None:
        importing.append(error.name)
    modules = [name.partition(".")[0] for name in importing]
    foreign = [name for name in modules if name not in (*OUR_PACKAGES, "__main__", *sys.stdlib_module_names)]
    if not foreign and isinstance(error, ImportError) and error.name:  # a name that an old version lacks
        foreign = [name for name in error.name.split(".")[:1] if name not in OUR_PACKAGES]
    if not foreign:
        return None
    package = _package_of(foreign[-1])
    if package == "onnxruntime" and is_installed("onnxruntime-gpu"):
        package = "onnxruntime-gpu"
    line = (requirements("gpu") | requirements("export") | requirements(BASE)).get(package, package)
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"{package} cannot be imported: {cause}. Run: {pip('install', '--force-reinstall', line)}"


def _package_of(module: str) -> str:
    top = module.partition(".")[0]
    return _PACKAGE_OF_MODULE.get(top, top.replace("_", "-"))
