"""Chooses values for a graph's inputs that it can run on."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from exporters.errors import ExportError
from exporters.tensors import TensorSpec

# These move values about without changing them, so an index that passes through is still an index.
MOVING_OPS = {"Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
MOVING_OPS |= {"Transpose", "Unsqueeze"}


def with_values(spec: TensorSpec, value: ir.Value, stated: tuple[float, float] | None) -> TensorSpec:
    """Give `spec` the range that the user stated, or else one that is safe for the graph input `value`."""
    dtype = np.dtype(spec.dtype)
    if stated is not None:
        low, high = _checked(spec, *stated)
    elif (rows := _table_rows(value)) is not None:
        low, high = 0, min(rows - 1, np.iinfo(dtype).max) if dtype.kind in "iu" else rows - 1
    elif "mask" in spec.name.lower():
        low, high = 1, 1  # Anything else would hide part of the sample.
    elif dtype.kind == "f":
        return replace(spec, mean=0, std=1)
    else:
        low, high = 0, 255 if dtype == np.uint8 else 1
    return replace(spec, low=low, high=high)


def _table_rows(value: ir.Value) -> int | None:
    """The length of the shortest table that `value` is used to index."""
    found = []
    for node, index in value.uses():
        table = node.inputs[0]
        if node.op_type == "Gather" and index == 1 and table is not None:
            if (tensor := ir.convenience.get_const_tensor(table)) is not None:
                found.append(tensor.shape.numpy()[node.attributes.get_int("axis", 0)])
        elif node.op_type in MOVING_OPS and index == 0:
            found += [rows for output in node.outputs if (rows := _table_rows(output)) is not None]
    return min(found, default=None)


def _checked(spec: TensorSpec, low: float, high: float) -> tuple[float, float]:
    dtype = np.dtype(spec.dtype)
    if dtype.kind == "f":
        least, most, kind = float(np.finfo(dtype).min), float(np.finfo(dtype).max), "numbers"
    else:
        limits = np.iinfo(dtype if dtype.kind in "iu" else np.int64)
        least, most, kind = *((0, 1) if dtype.kind == "b" else (limits.min, limits.max)), "whole numbers"
        low, high = (int(end) if float(end).is_integer() else math.nan for end in (low, high))
    if not least <= low <= high <= most:
        raise ExportError(
            f"--input-range does not fit {spec.name}, which is {spec.dtype}. "
            f"Give two {kind} from {least:g} to {most:g}, the lower first."
        )
    return low, high
