"""Checks of what compose.yaml needs. The versions are those of docs/deployment.md."""

import re
import shutil
import subprocess
from pathlib import Path

from fleetmark.doctor.abilities import visible_gpus
from loadgen.errors import FleetmarkError

OLDEST_COMPOSE = (2, 24)  # has !reset
OLDEST_DRIVER = (580,)  # for the image's CUDA 13
DOCKER_TIMEOUT_S = 10


def on_cpu() -> str:
    if not shutil.which("docker"):
        raise FleetmarkError("there is no docker. Install it: https://docs.docker.com/engine/install/")
    endpoint = _docker("context", "inspect", "--format={{.Endpoints.docker.Host}}")
    if endpoint.startswith("unix://") and not Path(endpoint.removeprefix("unix://")).exists():
        raise FleetmarkError(f"no Docker engine runs at {endpoint}. Start it: systemctl start docker")
    engine = _docker("version", "--format={{.Server.Version}}")
    compose = _docker("compose", "version", "--short", check=False)
    if _numbers(compose) < OLDEST_COMPOSE:
        raise FleetmarkError(
            f"Docker Compose is {compose or 'missing'}, but must be 2.24 or later. "
            "Install it: https://docs.docker.com/compose/install/"
        )
    return f"Docker {engine}, Compose {compose}"


def on_gpu() -> str:
    driver = visible_gpus()[0].driver
    found = on_cpu()
    if _numbers(driver) < OLDEST_DRIVER:
        raise FleetmarkError(f"NVIDIA's driver is {driver}, but the image needs 580 or later. Upgrade it.")
    if not shutil.which("nvidia-ctk"):
        raise FleetmarkError(
            "there is no NVIDIA Container Toolkit. Install it: "
            "https://docs.nvidia.com/datacenter/cloud-native/container-toolkit/"
        )
    return f"{found}, NVIDIA Container Toolkit"


def _docker(*arguments: str, check: bool = True) -> str:
    done = subprocess.run(["docker", *arguments], capture_output=True, text=True, timeout=DOCKER_TIMEOUT_S)
    if check and done.returncode:
        said = done.stderr.strip().partition("\n")[0]
        fix = " Join its group: usermod -aG docker $USER" if "permission denied" in said.lower() else ""
        raise FleetmarkError(f"`docker {arguments[0]}` failed: {said.rstrip('.')}.{fix}")
    return "" if done.returncode else done.stdout.strip()


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))
