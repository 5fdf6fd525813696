"""Neural collaborative filtering, as NeuMF (He et al., 2017), at the sizes of MovieLens 20M."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from exporters.network import Workload
from exporters.suite.recommenders import Recommender, perceptron
from exporters.tensors import TensorSpec


@dataclass(frozen=True)
class Config:
    users: int = 138_493
    items: int = 26_744
    factors: int = 64
    layers: tuple[int, ...] = (256, 256, 128, 64)


VARIANTS = {"ncf": Config()}


class NCF(Recommender):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.inputs = (
            TensorSpec("user", "int32", (1,), low=0, high=config.users - 1),
            TensorSpec("item", "int32", (1,), low=0, high=config.items - 1),
        )
        self.workload = Workload("pairs", 1, (1024, 16384, 65536, 1048576), latency_ms=10)
        self.user_factors = nn.Embedding(config.users, config.factors)
        self.item_factors = nn.Embedding(config.items, config.factors)
        self.user_features = nn.Embedding(config.users, config.layers[0] // 2)
        self.item_features = nn.Embedding(config.items, config.layers[0] // 2)
        self.hidden = perceptron(*config.layers)
        self.output = nn.Linear(config.factors + config.layers[-1], 1)

    def forward(self, user: Tensor, item: Tensor) -> tuple[Tensor]:
        user, item = user[:, 0], item[:, 0]
        product = self.user_factors(user) * self.item_factors(item)
        hidden = self.hidden(torch.cat([self.user_features(user), self.item_features(item)], dim=1))
        return (self.output(torch.cat([product, hidden], dim=1)).float().sigmoid(),)


NETWORK = NCF
