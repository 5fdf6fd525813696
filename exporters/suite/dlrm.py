"""DLRM (Naumov et al., 2019) with MLPerf's Criteo tables, each capped at `max_table_rows`."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from exporters.network import Workload
from exporters.suite.recommenders import Recommender, perceptron
from exporters.tensors import TensorSpec

DENSE_FEATURES = 13
# Uncapped, these take 96 GB in FP32.
TABLE_ROWS = (
    39884406, 39043, 17289, 7420, 20263, 3, 7120, 1543, 63, 38532951, 2953546, 403346, 10,
    2208, 11938, 155, 4, 976, 14, 39979771, 25641295, 39664984, 585935, 12972, 108, 36,
)  # fmt: skip


@dataclass(frozen=True)
class Config:
    bottom: tuple[int, ...] = (512, 256, 128)  # the last is also the width of the tables
    top: tuple[int, ...] = (1024, 1024, 512, 256)
    max_table_rows: int = 100_000


VARIANTS = {"dlrm": Config()}


class DLRM(Recommender):
    options = ("max_table_rows",)
    rows: Tensor
    first_rows: Tensor
    pairs: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        rows = np.array([min(count, config.max_table_rows) for count in TABLE_ROWS], np.int32)
        self.inputs = (
            TensorSpec("dense", "float32", (DENSE_FEATURES,), low=0, high=8),  # logarithms of counts
            # Each id is hashed into its table by a remainder, so one range suits all 26 columns.
            TensorSpec("categorical", "int32", (len(rows),), low=0, high=int(rows.max()) - 1),
        )
        self.workload = Workload("pairs", 1, (1024, 4096, 16384, 32768), 30, "mlperf")
        vectors, width = len(rows) + 1, config.bottom[-1]
        below_diagonal = np.flatnonzero(np.tri(vectors, k=-1))
        self.constant("rows", rows)
        self.constant("first_rows", rows.cumsum(dtype=np.int32) - rows)
        self.constant("pairs", below_diagonal)

        # One table after another, so that a single lookup serves them all.
        self.tables = nn.Embedding(int(rows.sum()), width)
        self.bottom = perceptron(DENSE_FEATURES, *config.bottom)
        self.top = perceptron(width + len(below_diagonal), *config.top)
        self.output = nn.Linear(config.top[-1], 1)

    def forward(self, dense: Tensor, categorical: Tensor) -> tuple[Tensor]:
        bottom = self.bottom(dense.to(self.dtype))  # [B, 128]
        embedded = self.tables(categorical % self.rows + self.first_rows)
        vectors = torch.cat([bottom[:, None], embedded], dim=1)  # [B, 27, 128]
        products = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)  # [B, 351]
        return (self.output(self.top(torch.cat([bottom, products], dim=1))).float().sigmoid(),)

    def initialise(self) -> None:
        super().initialise()
        self.tables.weight.mul_(0.5)  # spreads the probabilities without saturating them


NETWORK = DLRM
