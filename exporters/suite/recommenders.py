"""What NCF and DLRM share. A sample is one user-item pair, so a query holds thousands."""

from itertools import pairwise

from torch import nn

from exporters.network import Network
from exporters.tensors import TensorSpec


class Recommender(Network):
    check_batch_sizes = (1, 1024)
    outputs = (TensorSpec("probability", "float32", (1,)),)


def perceptron(*widths: int) -> nn.Sequential:
    """Linear layers, each followed by ReLU."""
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))
