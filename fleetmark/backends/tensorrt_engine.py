"""Runs a TensorRT engine. torch supplies the device memory, the pinned memory and the stream."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from exporters.tensorrt.builder import error_log


class Engine:
    def __init__(self, trt: ModuleType, path: Path, device: torch.device) -> None:
        self._log = error_log(trt)
        trt.init_libnvinfer_plugins(self._log, "")
        self._runtime = trt.Runtime(self._log)
        self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if self._engine is None:
            raise self._failure(
                f"{path.name} does not load in TensorRT {trt.__version__} on this GPU. Build it again here, "
                "or let Fleetmark do so: fleetmark export MODEL.onnx --runtime tensorrt"
            )
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise self._failure("out of memory for the engine's activations. Lower --max-batch-size")

        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self._inputs = [
            name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        ]
        self._outputs = [name for name in names if name not in self._inputs]
        self._dtypes = {name: np.dtype(trt.nptype(self._engine.get_tensor_dtype(name))) for name in names}
        for name in self._inputs:
            if self._engine.is_shape_inference_io(name):
                raise RuntimeError(f"the values of {name} set a shape. Serve it from NVIDIA's container")
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # name -> host bytes, device bytes

    def check_names(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        if set(inputs) != set(self._inputs) or not outputs or not set(outputs) <= set(self._outputs):
            raise ValueError(
                f"config.pbtxt has the inputs {list(inputs)} and the outputs {list(outputs)}, "
                f"but the engine has {self._inputs} and {self._outputs}"
            )

    def run(self, parts: Mapping[str, Sequence[np.ndarray]], outputs: Sequence[str]) -> list[np.ndarray]:
        """Join each input's parts along the first axis, run them, and return the named outputs."""
        self._log.errors.clear()
        with torch.cuda.stream(self._stream):
            for name in self._inputs:
                shape = (sum(map(len, parts[name])), *parts[name][0].shape[1:])
                if not self._context.set_input_shape(name, shape):
                    raise self._failure(f"{name} has the shape {list(shape)}, outside the engine's profile")
                array, host, device = self._bind(name, shape)
                np.concatenate(parts[name], out=array, casting="no")
                device.copy_(host, non_blocking=True)
            # TensorRT writes every output, whether or not the config lists it.
            bound = {
                name: self._bind(name, tuple(self._context.get_tensor_shape(name))) for name in self._outputs
            }
            if not self._context.execute_async_v3(self._stream.cuda_stream if self._stream else 0):
                raise self._failure("TensorRT could not run the batch")
            for name in outputs:
                _, host, device = bound[name]
                host.copy_(device, non_blocking=True)
        if self._stream:
            self._stream.synchronize()
        # Copies, because the next batch reuses the buffers.
        return [bound[name][0].copy() for name in outputs]

    def _bind(self, name: str, shape: tuple[int, ...]) -> tuple[np.ndarray, torch.Tensor, torch.Tensor]:
        """Return a tensor's host buffer, as an array and as bytes, and its device buffer."""
        if min(shape, default=0) < 0:
            raise RuntimeError(f"the shape of {name} depends on values. Serve it from NVIDIA's container")
        size_bytes = math.prod(shape) * self._dtypes[name].itemsize
        if name not in self._buffers or len(self._buffers[name][0]) < size_bytes:
            room = max(size_bytes, 1)  # Even an empty tensor needs an address.
            self._buffers[name] = (
                torch.empty(room, dtype=torch.uint8, pin_memory=self._stream is not None),
                torch.empty(room, dtype=torch.uint8, device=self._device),
            )
            self._context.set_tensor_address(name, self._buffers[name][1].data_ptr())
        host, device = (buffer[:size_bytes] for buffer in self._buffers[name])
        return host.numpy().view(self._dtypes[name]).reshape(shape), host, device

    def _failure(self, message: str) -> RuntimeError:
        return RuntimeError(" ".join([f"{message}.", *self._log.errors]))
