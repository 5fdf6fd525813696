"""What is learnt about a captured network before it serves: whether it is right, and how fast it is alone."""

import math
import time
from collections.abc import Iterable

import numpy as np
import torch

from exporters import torch_format
from exporters.network import Network
from fleetmark.backends.cuda_graphs import GraphRunner

# A GPU under full load slows to its power limit within a fraction of a second, and serving is no shorter.
SETTLE_S = 0.5
# The largest batch sets the model's share. The sizes between the swept ones only place an executed batch size.
LARGEST_S, SWEPT_S, BETWEEN_S = 0.7, 0.2, 0.04
CHECKED_ROWS = 4


def bare_samples_per_s(runner: GraphRunner, swept: Iterable[int] = ()) -> dict[int, float]:
    """Replay each graph back to back, with its inputs already on the GPU."""

    def time_replays(size: int, count: int) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(count):
            runner.graphs[size].replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / count

    def replay_s(size: int, for_s: float) -> float:
        return time_replays(size, math.ceil(for_s / time_replays(size, 1)))

    seconds = dict.fromkeys(swept, SWEPT_S) | {runner.sizes[-1]: LARGEST_S}
    replay_s(runner.sizes[-1], SETTLE_S)
    speeds = {
        size: round(size / replay_s(size, seconds.get(size, BETWEEN_S)), 1) for size in reversed(runner.sizes)
    }
    return dict(sorted(speeds.items()))


def worst_disagreement(runner: GraphRunner, plain: Network) -> float:
    """Compare each of the three compiled forms with the plain network, along the path that queries take."""
    rows = max(CHECKED_ROWS, *plain.check_batch_sizes)
    examples = plain.example_inputs(rows, np.random.default_rng(1))
    slot, errors = runner.new_slot(), []
    for staged, example in zip(slot.batch.inputs, examples, strict=True):
        staged[:] = np.resize(example, staged.shape)
    for size in {runner.sizes[0], runner.sizes[len(runner.sizes) // 2], runner.sizes[-1]}:
        runner.submit(slot, size)
        slot.done.synchronize()
        sides = (slot.batch.inputs, slot.batch.outputs)
        last_rows = [
            torch_format.as_tensors([array[:size][-rows:] for array in side], plain) for side in sides
        ]
        with torch_format.exact_inference():
            errors.append(plain.disagreement(*last_rows))
    slot.close()
    return float(np.max(errors))
