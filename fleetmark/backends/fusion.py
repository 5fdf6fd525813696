"""Rewrites a suite network for the GPU and compiles it. The function that it computes stays the same."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_weights

from exporters.network import Network
from exporters.suite.bert import Bert, Layer
from exporters.suite.dlrm import DLRM
from exporters.suite.resnet import Bottleneck, Trunk

ALIGNED_WIDTH = 8  # tensor cores load 16 bytes at a time


def compile_network(network: Network) -> None:
    """Each compiled part is built at its first three batch sizes: the first, any other, and 1."""
    torch._dynamo.config.recompile_limit = 64
    parts: Any = network
    if isinstance(getattr(network, "trunk", None), Trunk):
        # cuDNN's fused convolutions leave the compiler only the steps before and after them.
        parts.trunk = FusedTrunk(parts.trunk)
        normalise = parts.normalise
        parts.normalise = torch.compile(lambda image: _pad_channels(normalise(image)))
        parts.trunk.pool.compile()
        if hasattr(network, "select"):
            parts.select = torch.compile(parts.select)
        return
    if isinstance(network, Bert) and network.dtype == torch.float16:
        from fleetmark.backends import attention

        if network.config.width == network.config.heads * attention.HEAD_WIDTH:
            parts.layers = nn.ModuleList(map(FusedBertLayer, parts.layers))
    if isinstance(network, DLRM):
        _align_products(network)
    for unit in network.compile_units():
        unit.compile()


def _align_products(network: DLRM) -> None:
    """Repeat a product, with a weight of zero, until the top layer's input suits the fast matrix kernels.

    Left to itself, the compiler pads only if that wins a timing, which other work on the GPU can upset.
    """
    first: Any = network.top[0]
    missing = -first.in_features % ALIGNED_WIDTH
    network.pairs = F.pad(network.pairs, (0, missing))
    first.weight.data = F.pad(first.weight.data, (0, missing))
    first.in_features += missing


class FusedConv(nn.Module):
    """Convolution, BatchNorm, residual and ReLU in one kernel, so that activations cross memory once."""

    def __init__(self, conv: Any, norm: Any) -> None:
        super().__init__()
        statistics = (norm.running_mean.float(), norm.running_var.float(), norm.eps)
        weight, bias = fuse_conv_bn_weights(conv.weight.float(), None, *statistics, norm.weight, norm.bias)
        self.weight = weight.data.to(conv.weight.dtype, memory_format=torch.channels_last)
        self.bias = bias.data.to(conv.weight.dtype)
        self.stride, self.padding = conv.stride, conv.padding

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        geometry = (self.stride, self.padding, (1, 1), 1)
        if residual is None:
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, self.weight, residual, 1, self.bias, *geometry)


class FusedBottleneck(nn.Module):
    def __init__(self, block: Bottleneck) -> None:
        super().__init__()
        self.conv1 = FusedConv(block.conv1, block.bn1)
        self.conv2 = FusedConv(block.conv2, block.bn2)
        self.conv3 = FusedConv(block.conv3, block.bn3)
        self.shortcut = FusedConv(*block.downsample) if block.downsample else None
        if self.shortcut:
            self.conv3.bias += (
                self.shortcut.bias
            )  # The shortcut has no ReLU, so it runs as a plain convolution.

    def forward(self, x: Tensor) -> Tensor:
        residual = F.conv2d(x, self.shortcut.weight, stride=self.shortcut.stride) if self.shortcut else x
        return self.conv3(self.conv2(self.conv1(x)), residual)


class FusedTrunk(nn.Module):
    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.stem = FusedConv(trunk.conv1, trunk.bn1)
        self.stem.weight = _pad_channels(self.stem.weight)
        self.pool = _Pool()
        blocks = [block for block in trunk.modules() if isinstance(block, Bottleneck)]
        self.blocks = nn.Sequential(*map(FusedBottleneck, blocks))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(self.pool(self.stem(x)))


class _Pool(nn.Module):
    # Not nn.MaxPool2d, because the compiler skips torch's own modules.
    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, 3, 2, 1)


def _pad_channels(x: Tensor) -> Tensor:
    """cuDNN's fastest first layer takes four channels."""
    return F.pad(x, (0, 0, 0, 0, 0, 1)).contiguous(memory_format=torch.channels_last)


class FusedBertLayer(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.plain = layer

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        layer = self.plain
        attended = torch.ops.fleetmark.padded_attention(layer.qkv(x), padding, layer.heads)
        x = layer.attention_norm(x + layer.attention_out(attended))
        if isinstance(layer.up, nn.Linear):
            # cuBLAS applies GELU, in the tanh form, as it writes the product.
            up = torch._addmm_activation(layer.up.bias, x.flatten(0, 1), layer.up.weight.t(), use_gelu=True)
        else:
            up = F.gelu(layer.up(x.flatten(0, 1)), approximate="tanh")
        return layer.output_norm(x + layer.down(up).view_as(x))
