"""Starts ONNX Runtime on one device, and on no other."""

from typing import Any

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def open_session(graph: Any, *, threads: int, gpu: int | None, use_tf32: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    providers: list[Any] = [CPU]
    if gpu is not None:
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN in NVIDIA's wheels
        # The default search for convolution algorithms runs anew at each batch size, in mid-measurement.
        cuda = {"device_id": gpu, "use_tf32": int(use_tf32), "cudnn_conv_algo_search": "HEURISTIC"}
        providers.insert(0, (CUDA, cuda))
    session = onnxruntime.InferenceSession(graph, options, providers)
    # Left alone, ONNX Runtime moves to the CPU with only a warning, at load or after a failed run.
    session.disable_fallback()
    if gpu is not None and CUDA not in session.get_providers():
        raise RuntimeError(
            "ONNX Runtime could not start on the GPU. Check that onnxruntime-gpu matches the "
            "installed CUDA and cuDNN, and that plain onnxruntime is not installed beside it"
        )
    return session
