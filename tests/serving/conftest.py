"""One real Triton for the whole folder, with small models such as users write."""

import shutil

import numpy as np
import onnx
import pytest
import tritonclient.http as http
from onnx import TensorProto, helper, numpy_helper
from tritonclient.utils import np_to_triton_dtype

from fleetmark.embedded import embedded_triton


def write_onnx(repo, name, nodes, inputs, outputs, config=None, initializers=(), version=1):
    folder = repo / name / str(version)
    folder.mkdir(parents=True)
    inputs, outputs = ([helper.make_tensor_value_info(*each) for each in side] for side in (inputs, outputs))
    graph = helper.make_graph(nodes, name, inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    onnx.save(model, folder / "model.onnx")
    if config is not None:
        (repo / name / "config.pbtxt").write_text(config)


def write_python(repo, name, config, body):
    (repo / name / "1").mkdir(parents=True)
    (repo / name / "config.pbtxt").write_text(f'backend: "python"\n{config}')
    (repo / name / "1/model.py").write_text(
        "import time\nimport numpy as np\nimport triton_python_backend_utils as pb\nclass "
        f"TritonPythonModel:\n{body}"
    )


def tensors(data_type, dims=-1, x="x", y="y"):
    return (
        f'\ninput {{ name: "{x}" data_type: TYPE_{data_type} dims: {dims} }}\n'
        f'output {{ name: "{y}" data_type: TYPE_{data_type} dims: {dims} }}\n'
    )


def each_request(expression):
    return f"""
    def execute(self, requests):
        xs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", {expression})]) for x in xs]
    """


def write_models(repo):
    node, constant, FLOAT = helper.make_node, numpy_helper.from_array, TensorProto.FLOAT
    x, y = ("x", FLOAT, ["batch", 4]), ("y", FLOAT, ["batch", 4])
    for version in (1, 2):
        write_onnx(
            *(repo, "scale", [node("Mul", ["x", "by"], ["y"])], [x], [y]),
            config='platform: "onnxruntime_onnx" max_batch_size: 8 version_policy { all {} }'
            + tensors("FP32", 4),
            initializers=[constant(np.float32(version + 1), "by")],
            version=version,
        )
    write_onnx(
        *(repo, "no_config", [node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)], [x]),
        [("y", FLOAT, ["batch"])],
        initializers=[constant(np.array([1]), "axes")],
    )
    write_onnx(
        *(repo, "lookup", [node("Gather", ["table", "x"], ["y"])], [("x", TensorProto.INT64, ["batch", 1])]),
        [("y", TensorProto.INT64, ["batch", 1])],
        config='backend: "onnxruntime" max_batch_size: 16 dynamic_batching { '
        + "max_queue_delay_microseconds: 9000000 }"
        + tensors("INT64", 1),
        initializers=[constant(np.arange(100) * 7, "table")],
    )
    write_onnx(
        *(repo, "optional", [node("Add", ["x", "bias"], ["y"])], [("x", FLOAT, [2]), ("bias", FLOAT, [2])]),
        [("y", FLOAT, [2])],
        config='backend: "onnxruntime" input { name: "bias" data_type: TYPE_FP32 dims: 2 optional: true }'
        + tensors("FP32", 2),
        initializers=[constant(np.ones(2, np.float32), "bias")],
    )
    write_python(repo, "add_one", "max_batch_size: 8" + tensors("FP32", 4), each_request("x + 1"))
    write_python(repo, "negate", tensors("BOOL"), each_request("~x[::-1]"))
    write_python(repo, "shout", tensors("STRING"), each_request("np.array([s.upper() for s in x], object)"))
    write_python(
        *(repo, "stream", "model_transaction_policy { decoupled: true }" + tensors("FP16")),
        """
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for value in request.inputs()[0].as_numpy():
                sender.send(pb.InferenceResponse([pb.Tensor("y", np.array([value]))]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
    )
    write_python(
        *(repo, "running_sum", "max_batch_size: 1 sequence_batching {}" + tensors("INT32", 1)),
        """
    total = 0
    def execute(self, requests):
        self.total = self.total + requests[0].inputs()[0].as_numpy()
        return [pb.InferenceResponse([pb.Tensor("y", self.total)])]
    """,
    )
    write_python(repo, "broken", tensors("FP32"), "  def initialize(self, args): open('/no/such/vocabulary')")
    (repo / "pipeline/1").mkdir(parents=True)
    step = (
        '{{ model_name: "{}" model_version: -1 '
        'input_map {{ key: "x" value: "{}" }} output_map {{ key: "y" value: "{}" }} }}'
    )
    steps = f"{step.format('add_one', 'x', 'between')}, {step.format('scale', 'between', 'y')}"
    (repo / "pipeline/config.pbtxt").write_text(
        f'platform: "ensemble" max_batch_size: 8 ensemble_scheduling {{ step [{steps}] }}'
        + tensors("FP32", 4)
    )


@pytest.fixture(scope="session")
def repo(tmp_path_factory):
    repo = tmp_path_factory.mktemp("serving") / "my models"
    write_models(repo)
    return repo


@pytest.fixture(scope="session")
def small_repo(repo):
    """One complete model, with which Triton starts fastest."""
    return shutil.copytree(repo / "add_one", repo.parent / "small/add_one").parent


@pytest.fixture(scope="session")
def triton(repo):
    with embedded_triton(repo, [], gpus=[], log_path=repo.parent / "triton.log") as server:
        yield server


@pytest.fixture
def client(triton):
    with http.InferenceServerClient(triton.http_url.removeprefix("http://"), concurrency=16) as client:
        yield client


@pytest.fixture(scope="session")
def as_inputs():
    def convert(protocol=http, **arrays):
        return [
            protocol.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]

    return convert
