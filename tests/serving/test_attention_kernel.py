import pytest
import torch
from torch.nn import functional as F


@pytest.mark.parametrize("length", [384, 100])
def test_the_kernel_agrees_with_pytorch_under_any_mask(length, monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    pytest.importorskip("triton", reason="only CUDA builds of torch bring the Triton language")
    from fleetmark.backends.attention import padded_attention

    torch.manual_seed(0)
    qkv = torch.randn(2, length, 3 * 128, device=device).half()
    padding = (torch.rand(2, 1, 1, length, device=device) < 0.3).half() * -10_000
    padding[0, ..., :70] = -10_000  # a whole tile of keys
    q, k, v = (t.unflatten(2, (2, 64)).transpose(1, 2) for t in qkv.float().chunk(3, dim=2))
    expected = F.scaled_dot_product_attention(q, k, v, padding.float()).transpose(1, 2).flatten(2)
    torch.testing.assert_close(padded_attention(qkv, padding, 2).float(), expected, atol=2e-3, rtol=0)
