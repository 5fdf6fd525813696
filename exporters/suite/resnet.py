"""ResNet50 v1.5 (He et al., 2015, with each stage's stride on its 3x3 convolution)."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional as F

from exporters.network import Workload
from exporters.suite.images import ImageNetwork
from exporters.tensors import TensorSpec


@dataclass(frozen=True)
class Config:
    blocks: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    image_size: int = 224
    classes: int = 1000
    checkpoint: str | None = "timm/resnet50.a1_in1k"


VARIANTS = {"resnet50": Config()}


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, first: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.downsample = nn.Sequential()
        if first:
            self.downsample.extend(
                [nn.Conv2d(channels, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width)]
            )

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class Trunk(nn.Module):
    """The stem and one stage for each stride."""

    def __init__(self, blocks: tuple[int, ...], width: int, strides: tuple[int, ...]) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.stages = nn.Sequential()
        self.channels = width
        for index, (count, stride) in enumerate(zip(blocks, strides, strict=True)):
            inner = width << index
            first = Bottleneck(self.channels, inner, stride, first=True)
            self.channels = 4 * inner
            rest = [Bottleneck(self.channels, inner, 1, first=False) for _ in range(count - 1)]
            self.stages.append(nn.Sequential(first, *rest))

    def damp_residuals(self) -> None:
        """Untrained BatchNorm does not normalise, so each block would otherwise double the variance."""
        for block in self.modules():
            if isinstance(block, Bottleneck):
                block.bn3.weight.fill_(0.25)

    def forward(self, x: Tensor) -> Tensor:
        return self.stages(F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1))


class ResNet(ImageNetwork):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.take_images(config.image_size)
        self.outputs = (TensorSpec("logits", "float32", (config.classes,)),)
        self.workload = Workload("images", 1, (1, 8, 32, 128), latency_ms=15, bound_source="mlperf")
        self.trunk = Trunk(config.blocks, config.width, strides=(1, 2, 2, 2))
        self.fc = nn.Linear(self.trunk.channels, config.classes)

    def forward(self, image: Tensor) -> tuple[Tensor]:
        features = self.trunk(self.normalise(image))  # [B, 2048, 7, 7]
        return (self.fc(features.mean((2, 3))).float(),)

    def initialise(self) -> None:
        super().initialise()
        self.trunk.damp_residuals()

    def from_checkpoint(self, checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
        def rename(key: str) -> str:
            if key.startswith("layer"):
                return f"trunk.stages.{int(key[5]) - 1}{key[6:]}"
            return key if key.startswith("fc.") else f"trunk.{key}"

        return {rename(key): tensor for key, tensor in checkpoint.items()}


NETWORK = ResNet
