"""Forward convolutions in DeepBench's NCHW layout, through cuDNN on a GPU."""

import torch
from torch import Tensor
from torch.nn import functional

from fleetmark.kernels.operands import exact, random, relative_error, spread_over
from fleetmark.kernels.problems import Convolution

CHECKED = 3  # rows, and as many columns, of every output image


class ConvolutionKernel:
    def __init__(self, problem: Convolution, precision: str, device: torch.device) -> None:
        self.problem = p = problem
        shape = (p.filters, p.channels, p.filter_height, p.filter_width)
        self.images = random((p.batch, p.channels, p.height, p.width), precision, device)
        self.filters = random(shape, precision, device, (p.weights / p.filters) ** -0.5)

    def __call__(self) -> Tensor:
        return functional.conv2d(self.images, self.filters, None, self.problem.stride, self.problem.padding)

    def error(self) -> float:
        p, output = self.problem, self()
        padded, filters = functional.pad(self.images, [p.padding] * 4), exact(self.filters).flatten(1)
        found, patches = [], []
        for row in spread_over(output.shape[2], CHECKED):
            for column in spread_over(output.shape[3], CHECKED):
                top, left = row * p.stride, column * p.stride
                patches.append(padded[..., top : top + p.filter_height, left : left + p.filter_width])
                found.append(output[..., row, column])
        return relative_error(exact(torch.cat(found)), exact(torch.cat(patches)).flatten(1) @ filters.T)
