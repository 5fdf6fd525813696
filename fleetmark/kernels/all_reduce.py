"""All-reduce through `torch.distributed`. Every rank is a worker process on this machine, and runs this."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from fleetmark.kernels.operands import relative_error, require_room, spread_over
from fleetmark.kernels.problems import AllReduce
from fleetmark.kernels.timing import Timing

ROUNDS = 5
GPU_CALLS = 10  # in a round. Each multiplies the values by the number of ranks, so they are put back between.
HEAD_START_CYCLES = 2_000_000
CHECKED = 1024


def join(rank: int, ranks: int, device: torch.device, meeting_place: Path) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    store = dist.FileStore(str(meeting_place), ranks)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=ranks
    )


def time_all_reduce(problem: AllReduce, device: torch.device) -> tuple[Timing, int, float]:
    """Return the slowest rank's timing, the bytes on each rank, and the worst rank's error."""
    require_room(2 * 4 * problem.elements * (1 if device.type == "cuda" else problem.ranks), device)
    generator = torch.Generator(device).manual_seed(dist.get_rank())
    original = torch.randn(problem.elements, generator=generator, device=device)
    values = original.clone()
    dist.all_reduce(values)

    indices = spread_over(problem.elements, CHECKED)
    gathered = [torch.empty(len(indices), device=device) for _ in range(problem.ranks)]
    dist.all_gather(gathered, original[indices])
    error = relative_error(values[indices], torch.stack(gathered).double().sum(0))

    time_round = _gpu_round_s if device.type == "cuda" else _cpu_round_s
    worst = torch.tensor([error, *(time_round(values.copy_(original)) for _ in range(ROUNDS))], device=device)
    dist.all_reduce(worst.nan_to_num_(torch.inf), dist.ReduceOp.MAX)
    error, *samples_s = worst.tolist()
    return Timing(samples_s, "events" if device.type == "cuda" else "clock"), values.nbytes, error


def _gpu_round_s(values: torch.Tensor) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START_CYCLES)  # the launches queue up behind it
    dist.all_reduce(values)  # lines the ranks up
    start.record()
    for _ in range(GPU_CALLS):
        dist.all_reduce(values)
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1e3 / GPU_CALLS


def _cpu_round_s(values: torch.Tensor) -> float:
    dist.barrier()
    started = time.perf_counter()
    dist.all_reduce(values)
    return time.perf_counter() - started
