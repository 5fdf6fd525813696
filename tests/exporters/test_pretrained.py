"""Checkpoints load into our networks and give what `transformers` gives."""

import numpy as np
import pytest
import torch
import transformers

from exporters import onnx_format, suite, weights
from exporters.config import read_description
from exporters.errors import ExportError
from exporters.export import export_model
from tests.exporters.small import SMALL


def checkpoint_or_skip(model_id):
    try:
        return weights.fetch_checkpoint(model_id)
    except weights.CheckpointUnavailable as error:
        pytest.skip(str(error))


def generate(model, prompt, count):
    ids = torch.tensor(prompt)
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, ids.shape[1] :].tolist()


def test_pretrained_gpt2_generates_the_tokens_of_transformers():
    skeleton = suite.skeleton("gpt2", {"sequence_length": 5, "decode_steps": 12})
    ours = weights.pretrained(skeleton, checkpoint_or_skip(skeleton.config.checkpoint), seed=0)
    theirs = transformers.GPT2LMHeadModel.from_pretrained(skeleton.config.checkpoint)
    prompts = [[464, 3139, 286, 4881, 318], [7454, 2402, 257, 640, 612]]
    assert ours(torch.tensor(prompts, dtype=torch.int32))[0].tolist() == generate(theirs, prompts, 12)


def test_the_onnx_loop_generates_the_tokens_of_transformers(exported, small):
    ours = small("gpt2").step
    theirs = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=100)
    )
    # Both list their parameters in the same order, but `transformers` stores a block's matrices transposed.
    for (key, source), target in zip(ours.named_parameters(), theirs.eval().parameters(), strict=True):
        target.data = source.t() if key.startswith("blocks") else source
    prompts = np.random.default_rng(0).integers(0, 100, (5, 7))
    (tokens,) = onnx_format.runner(exported("gpt2") / "1")([prompts.astype(np.int32)])
    assert tokens.tolist() == generate(theirs, prompts, 6)
    assert (tokens[:, 1:] != tokens[:, :-1]).mean() > 0.3


def test_bert_gives_the_span_logits_of_transformers_on_padded_text():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, vocab_size=100, hidden_act="gelu_new", initializer_range=0.3)
    theirs = transformers.BertForQuestionAnswering(config).eval()
    skeleton = suite.skeleton("bert_large", SMALL["bert_large"])
    ours = skeleton.with_state(skeleton.from_checkpoint(theirs.state_dict()))
    ids, mask, segments = map(torch.tensor, ours.example_inputs(2, np.random.default_rng(0)))
    assert not mask.all()
    expected = theirs(input_ids=ids, attention_mask=mask, token_type_ids=segments)
    actual = ours(ids, mask, segments)
    torch.testing.assert_close(actual, (expected.start_logits, expected.end_logits), atol=1e-4, rtol=1e-4)


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return {"runtime": "torch", "settings": SMALL["bert_base"] | {"checkpoint": "not/cached"}}


def test_pretrained_weights_are_recorded_and_not_given_up_when_the_network_goes(
    offline, small, tmp_path, monkeypatch
):
    with monkeypatch.context() as online:
        online.setattr("exporters.export.fetch_checkpoint", lambda _: tmp_path)
        online.setattr("exporters.export.pretrained", lambda *_: small("bert_base"))
        export_model("bert_base", repo=tmp_path, **offline)
    description = read_description(tmp_path / export_model("bert_base", repo=tmp_path, **offline))
    assert (description["weights"], description["checkpoint"]) == ("pretrained", "not/cached")


def test_weights_that_cannot_be_had_are_seeded_with_a_warning(offline, tmp_path, capsys):
    name = export_model("bert_base", repo=tmp_path, **offline)
    assert "warning: could not get not/cached" in capsys.readouterr().err
    assert read_description(tmp_path / name)["weights"] == "seeded"


def test_insisting_on_pretrained_weights_fails_when_they_cannot_be_had(offline, tmp_path):
    with pytest.raises(ExportError, match=r"could not get not/cached.*--weights seeded"):
        export_model("bert_base", repo=tmp_path, weights="pretrained", **offline)
    assert not list(tmp_path.iterdir())


def test_a_damaged_checkpoint_is_named(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ExportError, match="does not hold the weights"):
        weights.pretrained(suite.skeleton("resnet50"), tmp_path / "model.safetensors", seed=0)
