"""Which optional extra brings which module."""

EXTRA_OF_MODULE = {
    "huggingface_hub": "export",
    "onnx": "export",
    "onnx_ir": "export",
    "onnxruntime": "export",
    "onnxscript": "export",
    "PIL": "export",
    "safetensors": "export",
    "torch": "export",
    "transformers": "export",
    "tensorrt": "gpu",
}


def install_hint(module: str) -> str | None:
    """Say how to install a missing module, or return None when no extra brings it."""
    package = module.partition(".")[0]
    extra = EXTRA_OF_MODULE.get(package)
    if extra is None:
        return None
    return (
        f"this needs {package}, which comes with the `{extra}` extra. "
        f'In Fleetmark\'s checkout, run: pip install ".[{extra}]"'
    )
