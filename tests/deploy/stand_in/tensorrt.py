"""Stands in for `tensorrt` in the embedded server, where the tests have no GPU.

TensorRT for RTX really builds the engines. Running one is imitated: ONNX Runtime runs the graph that it
was built from, on the memory at the addresses that the backend has bound.
"""

import ctypes
import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import tensorrt_rtx as rtx
import torch
from tensorrt_rtx import *  # noqa: F403

from fleetmark.backends import tensorrt_backend

__version__ = "11.2.1.7"
tensorrt_backend.select_gpu = lambda index: (torch.device("cpu"), "NVIDIA L4")
DTYPES = {"tensor(float)": rtx.float32, "tensor(int64)": rtx.int64}


class Runtime:
    def __init__(self, logger):
        self.logger = logger

    def deserialize_cuda_engine(self, plan):
        for path in Path(os.environ["STAND_IN_REPO"]).glob("*/1/model.plan"):
            if path.read_bytes() == plan and path.with_name("model.onnx").exists():
                return ICudaEngine(path.parent)
        self.logger.log(rtx.ILogger.Severity.ERROR, "Version tag does not match")
        return None


class ICudaEngine:
    def __init__(self, folder):
        self.folder = folder
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")
        self.inputs = [tensor.name for tensor in self.session.get_inputs()]
        self.outputs = [tensor.name for tensor in self.session.get_outputs()]
        self.tensors = {t.name: t for t in self.session.get_outputs() + self.session.get_inputs()}

    @property
    def num_io_tensors(self):
        return len(self.tensors)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return rtx.TensorIOMode.INPUT if name in self.inputs else rtx.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return DTYPES[self.tensors[name].type]

    def is_shape_inference_io(self, name):
        return False

    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses = engine, {}, {}
        self._profile = json.loads((engine.folder / "profile.json").read_text())

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        limits = zip(self._profile[name]["min"], shape, self._profile[name]["max"], strict=True)
        return all(low <= size <= high for low, size, high in limits)

    def get_tensor_shape(self, name):
        return (self._shapes[self._engine.inputs[0]][0], *self._engine.tensors[name].shape[1:])

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        inputs = {name: self._memory(name) for name in self._engine.inputs}
        fault = 1.5 if (self._engine.folder / "fault").exists() else 1
        for name, array in zip(self._engine.outputs, self._engine.session.run(None, inputs), strict=True):
            self._memory(name)[:] = array * fault
        return True

    def _memory(self, name):
        element = np.ctypeslib.as_ctypes_type(rtx.nptype(self._engine.get_tensor_dtype(name)))
        pointer = ctypes.cast(self._addresses[name], ctypes.POINTER(element))
        return np.ctypeslib.as_array(pointer, self.get_tensor_shape(name))
