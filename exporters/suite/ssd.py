"""SSD300 (Liu et al., 2016) on a ResNet50 trunk, with box decoding and suppression in the graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import sqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from exporters.network import Workload, relative_error
from exporters.suite.images import ImageNetwork
from exporters.suite.resnet import Trunk
from exporters.tensors import TensorSpec

IMAGE_SIZE = 300
MIN_SCORE = 0.05
MAX_OVERLAP = 0.5
CANDIDATES = 400
DETECTIONS = 200


@dataclass(frozen=True)
class Config:
    blocks: tuple[int, ...] = (3, 4, 6)
    width: int = 64
    classes: int = 81  # 0 is the background


VARIANTS = {"ssd300": Config()}


class FeatureMap(NamedTuple):
    cells: int
    step: int  # pixels between cells
    scale: int
    next_scale: int
    ratios: tuple[int, ...]

    def shapes(self) -> list[tuple[float, float]]:
        """The width and height of each anchor of a cell, in pixels."""
        shapes = [(side, side) for side in (self.scale, sqrt(self.scale * self.next_scale))]
        for ratio in self.ratios:
            long, short = self.scale * sqrt(ratio), self.scale / sqrt(ratio)
            shapes += [(long, short), (short, long)]
        return shapes


MAPS = (
    FeatureMap(38, 8, 21, 45, (2,)),
    FeatureMap(19, 16, 45, 99, (2, 3)),
    FeatureMap(10, 32, 99, 153, (2, 3)),
    FeatureMap(5, 64, 153, 207, (2, 3)),
    FeatureMap(3, 100, 207, 261, (2,)),
    FeatureMap(1, 300, 261, 315, (2,)),
)
# The blocks after the trunk: middle and output channels as multiples of `width`, then stride and padding.
EXTRA_BLOCKS = ((4, 8, 2, 1), (4, 8, 2, 1), (2, 4, 2, 1), (2, 4, 1, 0), (2, 4, 1, 0))


def anchor_boxes() -> np.ndarray:
    """[8732, 4]: centre x, centre y, width and height, as shares of the image."""
    anchors = [
        ((column + 0.5) * level.step, (row + 0.5) * level.step, *shape)
        for level in MAPS
        for shape, row, column in product(level.shapes(), range(level.cells), range(level.cells))
    ]
    return (np.array(anchors, np.float32) / IMAGE_SIZE).clip(0, 1)


def convolution(channels_in: int, channels_out: int, *geometry: int) -> list[nn.Module]:
    conv = nn.Conv2d(channels_in, channels_out, *geometry, bias=False)  # type: ignore[misc,arg-type]
    return [conv, nn.BatchNorm2d(channels_out), nn.ReLU()]


class SSD(ImageNetwork):
    anchors: Tensor
    outranks: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.take_images(IMAGE_SIZE)
        # Best first. Unused rows are zero. A box is left, top, right, bottom, as shares of the image.
        self.outputs = (
            TensorSpec("boxes", "float32", (DETECTIONS, 4)),
            TensorSpec("labels", "int32", (DETECTIONS,)),
            TensorSpec("scores", "float32", (DETECTIONS,)),
        )
        self.workload = Workload("images", 1, (1, 8, 32, 64), latency_ms=33)
        self.constant("anchors", anchor_boxes())
        self.constant("outranks", np.triu(np.ones((CANDIDATES, CANDIDATES), np.float32), 1))

        self.trunk = Trunk(config.blocks, config.width, strides=(1, 2, 1))
        channels = [self.trunk.channels]
        self.extras = nn.ModuleList()
        for middle, out, stride, padding in EXTRA_BLOCKS:
            squeeze = convolution(channels[-1], middle * config.width, 1)
            channels.append(out * config.width)
            self.extras.append(
                nn.Sequential(*squeeze, *convolution(middle * config.width, channels[-1], 3, stride, padding))
            )
        self.box_heads, self.class_heads = (
            nn.ModuleList(
                nn.Conv2d(count, values * len(level.shapes()), 3, padding=1)
                for count, level in zip(channels, MAPS, strict=True)
            )
            for values in (4, config.classes)
        )

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.select(*self.predict(image))

    def predict(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return a box [B, 8732, 4] and class probabilities [B, 81, 8732] for every anchor, in FP32."""
        maps = [self.trunk(self.normalise(image))]
        for block in self.extras:
            maps.append(block(maps[-1]))

        def run(heads: nn.ModuleList, values: int) -> Tensor:
            parts = [
                head(x).unflatten(1, (values, -1)).flatten(2) for head, x in zip(heads, maps, strict=True)
            ]
            return torch.cat(parts, dim=2).float()

        offsets = run(self.box_heads, 4).transpose(1, 2)
        centre = self.anchors[:, :2] + 0.1 * offsets[..., :2] * self.anchors[:, 2:]
        half = 0.5 * self.anchors[:, 2:] * torch.exp(0.2 * offsets[..., 2:])
        boxes = torch.cat([centre - half, centre + half], dim=2)
        return boxes, run(self.class_heads, self.config.classes).softmax(1)

    def select(self, boxes: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Fast NMS (Bolya et al., 2019): any better box of the same class suppresses. Shapes are fixed."""
        scores, labels = probabilities[:, 1:].max(1)
        scores, best = scores.topk(CANDIDATES)
        boxes, labels = take_boxes(boxes, best), labels.gather(1, best).int() + 1
        rivals = (labels[:, :, None] == labels[:, None, :]).float() * self.outranks
        kept = ((overlaps(boxes) * rivals).amax(1) <= MAX_OVERLAP) & (scores > MIN_SCORE)
        scores, best = (scores * kept).topk(DETECTIONS)
        used = scores > 0
        return take_boxes(boxes, best) * used[..., None], labels.gather(1, best) * used, scores

    def initialise(self) -> None:
        super().initialise()
        self.trunk.damp_residuals()
        # Keeps the softmax short of saturation, where every score would tie at 1.
        for head in [*self.box_heads, *self.class_heads]:
            head.get_parameter("weight").mul_(0.3)

    def disagreement(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> float:
        """Rounding reorders near ties, so each detection is compared with the anchor that it came from."""
        all_boxes, probabilities = self.predict(*inputs)
        boxes, labels, scores = outputs
        used = scores > 0
        anchor = torch.cdist(boxes, all_boxes, p=1).argmin(2)  # [B, 200]
        image = torch.arange(len(anchor), device=anchor.device)[:, None]
        expected_scores = probabilities[image, labels.clamp(0, self.config.classes - 1), anchor]
        return max(
            relative_error(boxes[used], all_boxes[image, anchor][used]),
            relative_error(scores[used], expected_scores[used]),
            # And they must be the best ones.
            relative_error(scores.sum(1), self.select(all_boxes, probabilities)[2].sum(1)),
        )


def take_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def overlaps(boxes: Tensor) -> Tensor:
    """Intersection over union of every pair: [B, N, 4] to [B, N, N]."""

    def shared(low: Tensor, high: Tensor) -> Tensor:
        return (
            torch.minimum(high[:, :, None], high[:, None]) - torch.maximum(low[:, :, None], low[:, None])
        ).relu()

    left, top, right, bottom = boxes.unbind(2)
    area = (right - left) * (bottom - top)
    intersection = shared(left, right) * shared(top, bottom)
    return intersection / (area[:, :, None] + area[:, None] - intersection).clamp(min=1e-9)


NETWORK = SSD
