import pytest
import torch

from exporters import fp8, torch_format
from exporters.config import read_description
from exporters.export import export_model

SMALL = {
    "bert_base": {"layers": 2, "width": 64, "heads": 1, "vocabulary": 100, "sequence_length": 16},
    "gpt2": {
        "layers": 1,
        "width": 64,
        "heads": 1,
        "vocabulary": 100,
        "sequence_length": 8,
        "decode_steps": 3,
    },
    "transformer_xl_base": {
        **{"layers": 1, "width": 64, "heads": 1, "sequence_length": 8, "memory_length": 8},
        "group_ends": (10, 20, 30, 40),
    },
}


@pytest.mark.parametrize("network", SMALL)
def test_an_fp8_transformer_stores_fp8_weights_and_its_measured_agreement(network, tmp_path):
    name = export_model(network, repo=tmp_path, runtime="torch", precision="fp8", settings=SMALL[network])
    loaded = torch_format.load(tmp_path / name / "1", "cpu")
    assert {tensor.dtype for key, tensor in loaded.state_dict().items() if ".up.w" in key} >= {fp8.E4M3}
    assert read_description(tmp_path / name)["agreement"]["error"] < 0.15


def test_an_input_far_beyond_the_calibrated_range_saturates_and_gives_no_nan():
    layer = fp8.Fp8Linear(torch.nn.Linear(16, 16).half().requires_grad_(False), largest_input=1)
    beyond, at_limit = (layer(torch.full((1, 1, 16), value).half()) for value in (1e4, fp8.HEADROOM))
    assert torch.equal(beyond, at_limit)
