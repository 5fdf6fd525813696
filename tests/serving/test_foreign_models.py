import json
import queue
import sys

import numpy as np
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from loadgen.errors import FleetmarkError
from tests.loadgen.support import wait_until

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def infer(triton, client, as_inputs):
    def call(model, x, inputs=None, **options):
        if model not in triton.devices:
            triton.load(model)
        return client.infer(model, as_inputs(x=x, **inputs or {}), **options).as_numpy("y")

    return call


def test_a_python_model_sees_its_real_input_whichever_numpy_is_installed(infer, repo):
    assert infer("add_one", X).tolist() == (X + 1).tolist()
    assert infer("negate", np.array([True, True, False])).tolist() == [True, False, False]
    assert "PyCapsule" not in (repo.parent / "triton.log").read_text()


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 1 does not run on this Python")
def test_a_python_model_takes_and_gives_bytes(infer):
    assert infer("shout", np.array([b"ab", b"", b"xyz"], object)).tolist() == [b"AB", b"", b"XYZ"]


def test_each_version_answers_with_its_own_graph(infer):
    assert infer("scale", X, model_version="1").tolist() == (X * 2).tolist()
    assert infer("scale", X).tolist() == (X * 3).tolist()


def test_an_onnx_file_with_no_config_is_described_from_its_graph(infer, client):
    assert infer("no_config", X).tolist() == [[6], [22]]
    assert "dynamic_batching" in client.get_model_config("no_config")


def test_an_optional_input_may_be_left_out(infer):
    assert infer("optional", X[0, :2]).tolist() == [1, 2]
    assert infer("optional", X[0, :2], {"bias": X[1, :2]}).tolist() == [4, 6]


def test_an_ensemble_brings_its_steps_and_they_still_tell_their_device(infer, client):
    assert infer("pipeline", X).tolist() == ((X + 1) * 3).tolist()
    for model in ("add_one", "scale", "pipeline"):
        config = client.get_model_config(model)
        assert json.loads(config["parameters"]["fleetmark.system"]["string_value"])["gpu_count"] == 0
        assert [group["kind"] for group in config["instance_group"]] == ["KIND_CPU"] * (model != "pipeline")


def test_a_sequence_model_keeps_its_state(infer):
    five = np.array([[5]], np.int32)
    infer("running_sum", five, sequence_id=1, sequence_start=True)
    assert infer("running_sum", five, sequence_id=1, sequence_end=True).item() == 10


def test_a_decoupled_model_streams_over_grpc(triton, as_inputs):
    triton.load("stream")
    answers = queue.Queue()
    with grpc.InferenceServerClient(triton.grpc_url.removeprefix("grpc://")) as client:
        client.start_stream(lambda result, error: answers.put(result.as_numpy("y").item()))
        client.async_stream_infer("stream", as_inputs(grpc, x=np.array([3, 1, 2], np.float16)))
        assert [answers.get(timeout=30) for _ in range(3)] == [3, 1, 2]


def test_concurrent_inputs_each_get_their_own_output_from_a_shared_batch(triton, client, as_inputs):
    triton.load("lookup")
    queries = np.split(np.arange(16).reshape(16, 1), [1, 4, 6, 11, 12])
    calls = [client.async_infer("lookup", as_inputs(x=query)) for query in queries]
    assert [call.get_result().as_numpy("y").tolist() for call in calls] == [(q * 7).tolist() for q in queries]

    def counted():  # Triton counts the queries after it has answered them, and their batch later still
        stats = client.get_inference_statistics("lookup")["model_stats"][0]
        return stats["inference_count"] == 16 and stats["execution_count"]

    assert wait_until(counted) == 1


def test_a_bad_request_does_not_fail_the_others_in_its_batch(triton, client, as_inputs):
    triton.load("lookup")
    good, bad = (client.async_infer("lookup", as_inputs(x=np.full((8, 1), row))) for row in (3, 1000))
    assert good.get_result().as_numpy("y").tolist() == [[21]] * 8
    with pytest.raises(InferenceServerException, match="out of data bounds"):
        bad.get_result()


def test_a_failed_load_gives_the_cause_and_leaves_the_server_ready(triton, client):
    with pytest.raises(FleetmarkError, match=r"(?s)broken failed to load: FileNotFound.*vocabulary.*--model"):
        triton.load("broken")
    assert client.is_server_ready()


def test_an_unloaded_model_is_gone(triton, client):
    triton.load("optional")
    triton.unload("optional")
    assert not client.is_model_ready("optional")
