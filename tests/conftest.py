import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def resnet50_repo(tmp_path_factory):
    """A repository with the pretrained ONNX ResNet50."""
    repo = tmp_path_factory.mktemp("resnet50_repo")
    command = [
        sys.executable,
        "-m",
        "fleetmark",
        "export",
        "resnet50",
        "--weights=pretrained",
        f"--repo={repo}",
    ]
    subprocess.run(command, check=True, capture_output=True)
    return repo
