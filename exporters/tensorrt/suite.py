"""The TensorRT variant of a suite network."""

from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelConfig

from exporters import torch_format
from exporters.network import Network
from exporters.tensorrt.variant import prepare_build


def prepare_suite_build(
    config: ModelConfig, model_dir: Path, recipe: Any, source: Network, seed: int
) -> None:
    inputs = source.example_inputs(max(source.check_batch_sizes), np.random.default_rng(seed))
    expected = []
    # A network with a measure of its own has no single right output that could be stored.
    if type(source).disagreement is Network.disagreement:
        with torch_format.exact_inference():
            expected = [output.cpu().numpy() for output in source(*torch_format.as_tensors(inputs, source))]
    prepare_build(config, model_dir, recipe, inputs, expected)
