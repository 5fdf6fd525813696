import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper
from PIL import Image

from exporters import int8, onnx_format
from exporters.config import read_description
from exporters.errors import ExportError
from exporters.export import export_model
from exporters.variant import plan_variant
from tests.exporters.small import SMALL


def plan(name, calibration):
    return plan_variant(name, precision="int8", settings=SMALL[name], calibration=calibration)


@pytest.mark.parametrize(
    ("name", "operator", "count"), [("resnet50", "Conv", 12), ("bert_base", "MatMul", 6)]
)
def test_layers_are_quantised_symmetrically(name, operator, count, exported):
    model_dir = exported(name, precision="int8")
    graph = onnx.load(model_dir / "1/model.onnx").graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    dequantised = {node.output[0]: node for node in graph.node if node.op_type == "DequantizeLinear"}
    layers = [
        node for node in graph.node if node.op_type == operator and set(node.input[:2]) <= set(dequantised)
    ]
    assert len(layers) == count
    zero_points = [constants[node.input[2]] for node in dequantised.values()]
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zero_points)
    description = read_description(model_dir)
    assert description["calibration"] == {"samples": 8, "source": "synthetic"}
    assert 0 < description["agreement"]["error"] < 0.15


def test_an_outlying_feature_does_not_drown_the_others(tmp_path):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(64, 16)).astype(np.float32), rng.normal(size=(16, 16)).astype(np.float32)
    x[:, 0] *= 1000
    weight[0] /= 1000
    model = ir.from_onnx_text(
        '<ir_version: 10, opset_import: ["": 20]> g (float[64,16] x) => (float[64,16] y) {y = MatMul(x, w)}',
        initializers=[ir.tensor(weight, name="w")],
    )
    int8.quantise(model, [[x]], scratch=tmp_path, weight_bits=7)
    onnx_format.save(model, tmp_path)
    (y,) = onnx_format.runner(tmp_path)([x])
    assert np.linalg.norm(y - x @ weight) < 0.05 * np.linalg.norm(x @ weight)


def test_a_graph_for_tensorrt_is_checked_without_kernels_that_overflow(tmp_path):
    # Two products of the largest steps overflow the 16-bit sums of a CPU without VNNI.
    x, weight = np.ones((4, 16), np.float32), np.ones((16, 16), np.float32)
    model = ir.from_onnx_text(
        '<ir_version: 10, opset_import: ["": 20]> g (float[4,16] x) => (float[4,16] y) {y = MatMul(x, w)}',
        initializers=[ir.tensor(weight, name="w")],
    )
    int8.quantise(model, [[x]], scratch=tmp_path, weight_bits=8)
    onnx_format.save(model, tmp_path)
    (y,) = onnx_format.runner(tmp_path, integer_kernels=False)([x])
    np.testing.assert_allclose(y, x @ weight, rtol=0.01)


def test_the_users_samples_set_the_scales_and_some_are_held_back_for_the_check(tmp_path):
    images = np.random.default_rng(0).integers(100, 131, (12, 64, 64, 3))
    np.savez(tmp_path / "grey.npz", image=images)
    options = {"precision": "int8", "settings": SMALL["resnet50"] | {"width": 16}}
    name = export_model("resnet50", repo=tmp_path, calibration=tmp_path / "grey.npz", **options)
    assert read_description(tmp_path / name)["calibration"] == {"samples": 9, "source": "user"}
    graph = onnx.load(tmp_path / name / "1/model.onnx").graph
    first = next(node for node in graph.node if node.op_type == "QuantizeLinear")
    scale = next(
        numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name == first.input[1]
    )
    assert 127 * scale == pytest.approx((130 / 255 - 0.406) / 0.225, rel=1e-3)


def test_a_folder_of_images_is_fitted_to_the_model_and_a_change_is_noticed(tmp_path):
    (tmp_path / "cats").mkdir()
    Image.new("L", (300, 200), 7).save(tmp_path / "cats/grey.PNG")
    (tmp_path / "notes.txt").write_text("not an image")
    variant = plan("resnet50", tmp_path)
    np.testing.assert_array_equal(variant.user_samples[0], np.full((1, 64, 64, 3), 7))
    Image.new("L", (300, 200), 8).save(tmp_path / "cats/grey.PNG")
    assert plan("resnet50", tmp_path).recipe(None) != variant.recipe(None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": None}, "no array named input_ids"),
        ({"input_ids": np.ones((2, 5), int)}, r"shape \[2, 5\].*input_ids \(int32 \[N, 12\]\)"),
        ({"input_ids": np.ones((2, 12))}, "input_ids is float64"),
        ({"input_ids": np.full((2, 12), 100)}, "outside 0 to 99"),
        ({"input_ids": np.ones((3, 12), int)}, "different numbers of samples"),
        ({"input_ids": np.ones((2, 12), object)}, "Object arrays cannot be loaded"),
    ],
)
def test_samples_that_do_not_fit_are_refused(changes, message, tmp_path):
    arrays = dict.fromkeys(("input_ids", "input_mask", "segment_ids"), np.ones((2, 12), int)) | changes
    np.savez(tmp_path / "text.npz", **{name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(ExportError, match=message):
        plan("bert_base", tmp_path / "text.npz")
