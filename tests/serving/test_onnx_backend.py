import importlib
import json
import sys
from types import ModuleType

import onnxruntime
import pytest


@pytest.mark.skipif(onnxruntime.get_device() == "GPU", reason="needs an ONNX Runtime without CUDA")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_instance_refuses_to_run_on_the_cpu(repo, monkeypatch):
    # Triton makes no GPU instance where there is no GPU, so the backend is called as its stub would.
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", ModuleType("triton_python_backend_utils"))
    backend = importlib.import_module("fleetmark.backends.onnx_backend").TritonPythonModel()
    arguments = {
        "model_config": json.dumps({"output": [], "instance_group": [{"count": 1}]}),
        "model_instance_kind": "GPU",
        "model_instance_device_id": "0",
        "model_repository": str(repo / "scale"),
        "model_version": "1",
    }
    with pytest.raises(RuntimeError, match="could not start on the GPU"):
        backend.initialize(arguments)
