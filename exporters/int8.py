"""Quantises an ONNX graph with symmetric INT8 QuantizeLinear and DequantizeLinear nodes.

ONNX Runtime's own quantiser either clips at the largest value or keeps every activation of every sample in
memory, and it cannot quantise just the shortcut of a residual sum, which TensorRT needs to fuse a block.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, TopologicalSortPass

from exporters import onnx_format
from exporters.agreement import Arrays

LARGEST = 127
# Narrower layers cost nothing, and often carry the outputs.
MIN_CHANNELS = 9
# Activations are counted by the top bits of their FP32 form, which gives 16 bins to each power of two.
DROPPED_BITS = 19
BIN_EDGES = (np.arange(0x7F800000 >> DROPPED_BITS, dtype=np.uint32) << DROPPED_BITS).view(np.float32)


def quantise(model: ir.Model, samples: Iterable[Arrays], *, scratch: Path, weight_bits: int) -> None:
    """Quantise each convolution and linear layer: weights for each output channel, inputs as a whole."""
    graph = model.graph
    layers = {node: axis for node in graph if (axis := _output_channel_axis(node)) is not None}
    uses = [(node, 0) for node in layers] + [(node, 1) for node in graph if _is_residual_sum(node, layers)]
    activations = list(dict.fromkeys(_input(node, index) for node, index in uses))
    rounded = {}
    for value, counts in zip(activations, _histograms(model, activations, samples, scratch), strict=True):
        scale = _scale_inputs(graph, value, np.array(best_clip(counts) / LARGEST))
        quantised = _append(graph, "QuantizeLinear", [value, *scale], f"{value.name}.int8")
        rounded[value] = _append(graph, "DequantizeLinear", [quantised, *scale], f"{value.name}.rounded")
    for node, index in uses:
        node.replace_input_with(index, rounded[_input(node, index)])
    for node, axis in layers.items():
        node.replace_input_with(1, _quantised_weight(graph, node, axis, 2 ** (weight_bits - 1) - 1))
    RemoveUnusedNodesPass()(model)
    TopologicalSortPass()(model)


def best_clip(counts: np.ndarray) -> float:
    """The magnitude to clip at for the least squared error: a wider range clips less and rounds more."""
    magnitudes = BIN_EDGES[1:][counts[1:] > 0].astype(np.float64) * (1 + 1 / 32)
    if not magnitudes.size:
        return 1.0
    clips = magnitudes[:, None]
    rounding = np.minimum((clips / LARGEST) ** 2 / 12, magnitudes**2)
    errors = np.where(magnitudes > clips, (magnitudes - clips) ** 2, rounding) @ counts[1:][counts[1:] > 0]
    return float(magnitudes[errors.argmin()])


def _histograms(
    model: ir.Model, values: list[ir.Value], samples: Iterable[Arrays], scratch: Path
) -> np.ndarray:
    graph = model.graph
    outputs = list(graph.outputs)
    counts = np.zeros((len(values), len(BIN_EDGES)), np.int64)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        graph.outputs[:] = values
        onnx_format.save(model, Path(folder))
        graph.outputs[:] = outputs
        run = onnx_format.runner(Path(folder))
        for sample in samples:
            for row, activation in zip(counts, run(sample), strict=True):
                bins = np.abs(activation, dtype=np.float32).ravel().view(np.int32) >> DROPPED_BITS
                row += np.bincount(bins, minlength=len(row))[: len(row)]
    return counts


def _output_channel_axis(node: ir.Node) -> int | None:
    """That axis of the node's weight, or None if the node is not a layer worth quantising."""
    if node.op_type not in ("Conv", "Gemm", "MatMul") or (weight := _input(node, 1).const_value) is None:
        return None
    axis = 0 if node.op_type == "Conv" or node.attributes.get_int("transB", 0) else 1
    channels = weight.shape.numpy()[axis]
    return axis if min(channels, weight.size // channels) >= MIN_CHANNELS else None


def _is_residual_sum(node: ir.Node, layers: Iterable[ir.Node]) -> bool:
    return (
        node.op_type == "Add"
        and _input(node, 0).producer() in layers
        and _input(node, 1).const_value is None
        and [user.op_type for user in node.successors()] == ["Relu"]
    )


def _quantised_weight(graph: ir.Graph, node: ir.Node, axis: int, largest: int) -> ir.Value:
    value = _input(node, 1)
    weight = _array(value).astype(np.float32)
    others = tuple(other for other in range(weight.ndim) if other != axis)
    scale, zero = _scale_inputs(graph, value, np.abs(weight).max(others) / largest, f"{node.name}.weight")
    steps = np.rint(weight / np.expand_dims(_array(scale), others)).clip(-largest, largest)
    stored = _constant(graph, f"{node.name}.weight", steps.astype(np.int8))
    return _append(graph, "DequantizeLinear", [stored, scale, zero], f"{node.name}.weight.rounded", axis=axis)


def _scale_inputs(graph: ir.Graph, value: ir.Value, step: np.ndarray, name: str = "") -> list[ir.Value]:
    """The scale, in the type of `value`, and a zero point of 0: TensorRT takes no other."""
    assert value.dtype is not None
    dtype = value.dtype.numpy()
    scale = np.maximum(step, np.finfo(np.float16).smallest_subnormal).astype(dtype)
    return [
        _constant(graph, f"{name or value.name}.scale", np.asarray(scale)),
        _constant(graph, f"{name or value.name}.zero", np.zeros(step.shape, np.int8)),
    ]


def _constant(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    tensor = ir.tensor(array)
    value = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def _append(graph: ir.Graph, operator: str, inputs: list[ir.Value], name: str, **attributes: int) -> ir.Value:
    output = ir.Value(name=name)
    graph.append(ir.node(operator, inputs, attributes, outputs=[output], name=name))
    return output


def _input(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def _array(value: ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()
