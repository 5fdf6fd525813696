from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import tritonclient.http as http
from PIL import Image
from skimage import data

from exporters import torch_format
from exporters.export import export_model

ESPRESSO, CATS = 967, range(281, 286)  # ImageNet's classes


def photograph(pixels):
    image = Image.fromarray(pixels)
    left = (image.width - image.height) // 2
    return np.array(image.resize((224, 224), box=(left, 0, left + image.height, image.height)))[None]


def test_real_photographs_sent_at_once_each_get_their_imagenet_class(resnet50_repo, repo, triton, as_inputs):
    (repo / "resnet50").symlink_to(resnet50_repo / "resnet50")
    triton.load("resnet50")

    def classify(pixels):
        with http.InferenceServerClient(triton.http_url.removeprefix("http://")) as client:
            return client.infer("resnet50", as_inputs(image=photograph(pixels))).as_numpy("logits").argmax()

    with ThreadPoolExecutor() as pool:
        coffee, cat = pool.map(classify, [data.coffee(), data.chelsea()])
    assert coffee == ESPRESSO
    assert cat in CATS


def test_a_torch_model_answers_as_its_network_does(repo, triton, client, as_inputs):
    settings = {"layers": 1, "width": 16, "heads": 1, "vocabulary": 100, "sequence_length": 8}
    name = export_model("bert_base", repo=repo, runtime="torch", settings=settings)
    triton.load(name)
    network = torch_format.load(repo / name / "1", "cpu")
    ids, mask, segments = inputs = network.example_inputs(3, np.random.default_rng(0))
    answer = client.infer(name, as_inputs(segment_ids=segments, input_ids=ids, input_mask=mask))
    np.testing.assert_allclose(
        answer.as_numpy("end_logits"), network(*map(torch.tensor, inputs))[1], atol=1e-5
    )
    assert client.get_model_config(name)["parameters"]["fleetmark.tf32"]["string_value"] == "false"
