"""What the image models share: RGB bytes on the wire, normalised in the graph."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from exporters.network import Network
from exporters.tensors import TensorSpec

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class ImageNetwork(Network):
    precisions = ("fp32", "fp16", "int8")
    pixel_mean: Tensor
    pixel_scale: Tensor

    def take_images(self, size: int) -> None:
        # A quarter of the bytes of FP32, in the layout that image decoders produce.
        self.inputs = (TensorSpec("image", "uint8", (size, size, 3), low=0, high=255),)
        self.constant("pixel_mean", 255 * IMAGENET_MEAN)
        self.constant("pixel_scale", 1 / (255 * IMAGENET_STD))

    def normalise(self, image: Tensor) -> Tensor:
        """[B, H, W, 3] bytes to [B, 3, H, W] floats."""
        # The cast comes first: TensorRT allows nothing else on UINT8.
        pixels = (image.float() - self.pixel_mean) * self.pixel_scale
        return pixels.to(self.dtype).permute(0, 3, 1, 2)

    def initialise(self) -> None:
        super().initialise()
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                module.weight.mul_(2**0.5)  # ReLU halves the variance

    def example_inputs(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Patches at every scale. White noise would look the same to the network in every image."""
        size = self.inputs[0].shape[0]
        image = torch.zeros(count, 3, size, size)
        for cells in (1, 2, 4, 8, 16, 32, 64, 128):
            shape = (count, 3, cells, cells)
            patches = rng.normal(size=(count, 1, cells, cells)) + 0.5 * rng.normal(size=shape)
            patches *= rng.uniform(0, 36, (count, 1, 1, 1))
            image += F.interpolate(torch.from_numpy(patches).float(), size)
        return [(image + 118).clamp(0, 255).permute(0, 2, 3, 1).byte().contiguous().numpy()]
