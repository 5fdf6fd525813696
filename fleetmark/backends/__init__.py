"""Backends for the embedded Triton. These modules run inside its Python backend's processes."""

# Triton's name for a backend, which is also the package that it needs -> the module with its
# TritonPythonModel.
MODULE_OF_BACKEND = {
    "onnxruntime": "fleetmark.backends.onnx_backend",
    "tensorrt": "fleetmark.backends.tensorrt_backend",
    "torch": "fleetmark.backends.torch_backend",
}
