"""Converts an FP32 graph to FP16, leaving in FP32 its inputs, its outputs and whatever does not fit.

ONNX Runtime on a CPU computes much of an FP16 graph in FP32, so it can hide an overflow that a GPU would
have. That is why the size of every tensor is measured here. ONNX Runtime's own converter does not do so.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, RemoveUnusedNodesPass, ShapeInferencePass

from exporters import onnx_format
from exporters.agreement import Arrays
from exporters.errors import ExportError
from exporters.own.input_values import MOVING_OPS

FLOAT, FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
# A tensor's peak must be a normal FP16 number, with room for inputs larger than the examples.
SMALLEST_PEAK = float(np.finfo(np.float16).smallest_normal)
LARGEST_PEAK = float(np.finfo(np.float16).max) / 4
# Counting, long sums, and the steps of a normalisation that is written out.
FP32_OPS = {"CumSum", "Pow", "Range", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare", "Sqrt"}
# Attention hides a token by adding a vast negative number before its Softmax. This one hides it as well.
MASKED_SCORE = -1e4
MASKING_OPS = MOVING_OPS | {"Add", "Mul", "Where"}


def convert(model: ir.Model, examples: Sequence[Arrays], scratch: Path) -> tuple[int, int]:
    """Convert in place. Return how many nodes now compute in FP16, and how many were too large or small."""
    InlinePass()(model)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    graph = model.graph
    _shrink_masks(graph)
    sizes = _size_arithmetic(graph)
    nodes = [node for node in graph if node not in sizes and _half_inputs(node, model.opset_imports[""])]
    values = {
        value for node in nodes for value in (*node.inputs, *node.outputs) if value and value.dtype == FLOAT
    }
    peaks = _peaks(model, values, examples, scratch) if values else {}
    unfit = {value for value, peak in peaks.items() if peak and not SMALLEST_PEAK <= peak <= LARGEST_PEAK}
    fitting = [node for node in nodes if unfit.isdisjoint((*node.inputs, *node.outputs))]
    if not fitting:
        raise ExportError("no part of the graph can be converted to FP16. Use --precision fp32.")

    halves: dict[ir.Value, ir.Value] = {}
    for node in fitting:
        _convert_node(node, _half_inputs(node, model.opset_imports[""]), halves)
    for node in graph:
        if node.op_type in ("Shape", "Size") and node.inputs[0] in halves:
            node.replace_input_with(0, halves[node.inputs[0]])
    graph.sort()
    # Most casts back to FP32, and most FP32 weights, now have no reader.
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    return len(fitting), len(nodes) - len(fitting)


def _convert_node(node: ir.Node, indices: list[int], halves: dict[ir.Value, ir.Value]) -> None:
    """Feed a node FP16 twins of its inputs, and cast its outputs back for any reader that stays in FP32."""
    graph = node.graph
    assert graph is not None
    for index in indices:
        value = node.inputs[index]
        assert value is not None
        if value not in halves:
            half = halves[value] = ir.val(f"{value.name}_fp16", FLOAT16, value.shape)
            if value.is_initializer() and value.const_value is not None:
                half.const_value = ir.tensor(value.const_value.numpy().astype(np.float16), name=half.name)
                graph.register_initializer(half)
            else:
                graph.insert_before(node, ir.node("Cast", [value], {"to": FLOAT16}, outputs=[half]))
        node.replace_input_with(index, halves[value])
    for half in node.outputs:
        if half.dtype == FLOAT:
            full = ir.val(half.name, FLOAT, half.shape)
            half.replace_all_uses_with(full, replace_graph_outputs=True)
            half.name, half.type = f"{half.name}_fp16", ir.TensorType(FLOAT16)
            graph.insert_after(node, ir.node("Cast", [half], {"to": FLOAT}, outputs=[full]))
            halves[full] = half


def _half_inputs(node: ir.Node, opset: int) -> list[int]:
    """The inputs to make FP16 so that all of a node's FP32 outputs follow. Empty if that cannot be done."""
    has_body = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
    if node.domain or has_body or node.op_type in FP32_OPS:
        return []
    if any(
        value is not None and value.name and value.dtype is None for value in (*node.inputs, *node.outputs)
    ):
        return []
    schema = onnx.defs.get_schema(node.op_type, opset)

    def formal(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> tuple[str, set[str]]:
        parameter = parameters[min(index, len(parameters) - 1)]  # The last may repeat.
        return parameter.type_str, parameter.types

    type_names = {
        index: formal(schema.inputs, index)[0]
        for index, value in enumerate(node.inputs)
        if value is not None and value.dtype == FLOAT and "tensor(float16)" in formal(schema.inputs, index)[1]
    }
    outputs = {formal(schema.outputs, i)[0] for i, value in enumerate(node.outputs) if value.dtype == FLOAT}
    return list(type_names) if outputs and outputs <= set(type_names.values()) else []


def _shrink_masks(graph: ir.Graph) -> None:
    """Otherwise every attention block would stay in FP32, and could not be fused."""
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor is None or tensor.dtype != FLOAT or tensor.size != 1:
            continue
        if tensor.numpy().item() < -LARGEST_PEAK and _ends_in_softmax(value):
            value.const_value = ir.tensor(np.full_like(tensor.numpy(), MASKED_SCORE), name=value.name)


def _ends_in_softmax(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        node.op_type in ("Shape", "Softmax")
        or (node.op_type in MASKING_OPS and all(map(_ends_in_softmax, node.outputs)))
        for node in value.consumers()
    )


def _size_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that work on tensors' sizes alone. FP16 cannot count past 2,048."""
    found: set[ir.Node] = set()
    for node in graph:
        varying = [value for value in node.inputs if value is not None and not value.is_initializer()]
        if node.op_type in ("Shape", "Size") or (
            varying and all(value.producer() in found for value in varying)
        ):
            found.add(node)
    return found


def _peaks(
    model: ir.Model, values: set[ir.Value], examples: Sequence[Arrays], scratch: Path
) -> dict[ir.Value, float]:
    """The largest magnitude that each value takes over the examples."""
    peaks = {
        value: float(np.abs(value.const_value.numpy()).max(initial=0))
        for value in values
        if value.const_value is not None
    }
    computed = [value for value in values if value not in peaks]
    probe = model.clone()
    by_name = ir.convenience.create_value_mapping(probe.graph)
    probe.graph.outputs.clear()
    for index, value in enumerate(computed):
        magnitude = ir.node("Abs", [by_name[str(value.name)]], outputs=[ir.val(f"fleetmark_abs_{index}")])
        peak = ir.val(f"fleetmark_peak_{index}", FLOAT, [])
        probe.graph.extend(
            [magnitude, ir.node("ReduceMax", magnitude.outputs, {"keepdims": 0}, outputs=[peak])]
        )
        probe.graph.outputs.append(peak)
    if not computed:
        return peaks
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        onnx_format.save(probe, Path(folder))
        run = onnx_format.runner(Path(folder))
        measured = np.max([run(inputs) for inputs in examples], axis=0, initial=0)
    return peaks | dict(zip(computed, map(float, measured), strict=True))
