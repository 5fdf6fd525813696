"""The `onnxruntime` backend. It loads the same models as the one in NVIDIA's container."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from fleetmark.backends.batching import Backend, Parts, join
from fleetmark.backends.onnx_session import CPU, open_session

DEFAULT_MAX_BATCH_SIZE = 4  # the container's, for a model whose config lists no tensors
TRITON_TYPE = {"float": "FP32", "float16": "FP16", "double": "FP64", "bfloat16": "BF16"}


class TritonPythonModel(Backend):
    @staticmethod
    def auto_complete_config(model_config: Any) -> Any:
        """Read the inputs and outputs from the graph, when the config lists none."""
        config = model_config.as_dict()
        if config["input"] and config["output"]:
            return model_config
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(_graph(Path(pb_utils.get_model_dir()), config), options, [CPU])
        listed = config["input"] + config["output"]
        tensors = session.get_inputs() + session.get_outputs()
        if not listed and all(tensor.shape and not isinstance(tensor.shape[0], int) for tensor in tensors):
            model_config.set_max_batch_size(config["max_batch_size"] or DEFAULT_MAX_BATCH_SIZE)
            if "sequence_batching" not in config:
                model_config.set_dynamic_batching()
        batched = config["max_batch_size"] > 0
        config["input"] = config["input"] or [_describe(tensor, batched) for tensor in session.get_inputs()]
        config["output"] = config["output"] or [
            _describe(tensor, batched) for tensor in session.get_outputs()
        ]
        return model_config

    def load(self, version_dir: Path) -> None:
        self.session = open_session(
            _graph(version_dir, self.config),
            threads=self.parameter("intra_op_thread_count") or self.cpu_threads(),
            gpu=self.gpu,
            use_tf32=self.parameter("fleetmark.tf32", True),
        )
        self._check_names()

    def infer(self, parts: Parts) -> Sequence[np.ndarray]:
        feeds = {name: join(arrays) for name, arrays in parts.items()}
        for name, array in feeds.items():
            if array.dtype == object:
                feeds[name] = np.vectorize(bytes.decode, otypes=[object])(array)
        tensors = self.config["input"] + self.config["output"]
        # Strings cannot be bound, and stay on the CPU in any case.
        if self.gpu is None or any(tensor["data_type"] == "TYPE_STRING" for tensor in tensors):
            return self.session.run(self.output_names, feeds)
        binding = self.session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for name in self.output_names:
            binding.bind_output(name, "cuda", self.gpu)
        self.session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    def _check_names(self) -> None:
        inputs = self.session.get_inputs() + self.session.get_overridable_initializers()
        for side, tensors in (("input", inputs), ("output", self.session.get_outputs())):
            types = {tensor.name: _triton_type(tensor) for tensor in tensors}
            for tensor in self.config[side]:
                if types.get(tensor["name"]) != tensor["data_type"]:
                    found = ", ".join(f"{name} ({data_type})" for name, data_type in types.items())
                    raise ValueError(
                        f"config.pbtxt has the {side} {tensor['name']} ({tensor['data_type']}), "
                        f"but the graph has: {found}"
                    )


def _graph(version_dir: Path, config: dict[str, Any]) -> str:
    # Triton fills in model.py as the file name of any Python-based backend's model.
    name = config.get("default_model_filename", "")
    path = version_dir / ("model.onnx" if name in ("", "model.py") else name)
    # A graph with external weights may come as a folder.
    return os.path.realpath(path / "model.onnx" if path.is_dir() else path)


def _triton_type(tensor: Any) -> str:
    element = tensor.type.removeprefix("tensor(").removesuffix(")")
    return "TYPE_" + TRITON_TYPE.get(element, element.upper())


def _describe(tensor: Any, batched: bool) -> dict[str, Any]:
    dims = [size if isinstance(size, int) else -1 for size in tensor.shape[batched:]]
    entry = {"name": tensor.name, "data_type": _triton_type(tensor), "dims": dims or [1]}
    # Triton has no tensors without dimensions, so one value a sample crosses the wire as [1].
    return entry | {"reshape": {"shape": []}} if batched and not dims else entry
