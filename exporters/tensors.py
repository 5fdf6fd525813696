"""A model's inputs and outputs as they cross the wire, and random values for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TensorSpec:
    """One sample of a tensor. An input also states its values: `low` to `high`, or `mean` and `std`."""

    name: str
    dtype: str  # NumPy's name for it
    shape: tuple[int, ...]  # without the batch axis
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    std: float | None = None

    @property
    def values(self) -> dict[str, float]:
        stated = {"low": self.low, "high": self.high, "mean": self.mean, "std": self.std}
        return {key: value for key, value in stated.items() if value is not None}

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        shape = (count, *self.shape)
        if self.low is None or self.high is None:
            return rng.normal(self.mean or 0, self.std or 1, shape).astype(self.dtype)
        if np.issubdtype(self.dtype, np.floating):
            return rng.uniform(self.low, self.high, shape).astype(self.dtype)
        return rng.integers(int(self.low), int(self.high), shape, endpoint=True).astype(self.dtype)


def random_inputs(specs: Sequence[TensorSpec], count: int, rng: np.random.Generator) -> list[np.ndarray]:
    return [spec.draw(count, rng) for spec in specs]
