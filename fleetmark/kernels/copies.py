"""Bandwidth: within the device's memory, and over the bus in each direction."""

import torch

from fleetmark.kernels import problems
from fleetmark.kernels.operands import free_bytes
from fleetmark.kernels.problems import Copy
from fleetmark.kernels.timing import Timing, time_calls

CPU = torch.device("cpu")
BUDGET_S = 0.2


def time_copy(problem: Copy, device: torch.device) -> tuple[Timing, int, float]:
    """Return the timing, the bytes that count, and the share of values that arrived wrong."""
    inside = problem.name == problems.DEVICE_MEMORY
    room = min(free_bytes(place) for place in ([device] if inside else [device, CPU]))
    words = min(problem.most_bytes, room // 4) // 8
    original = torch.empty(words, dtype=torch.int64, device=device).random_(1, None)
    if inside:
        source, target = original, torch.zeros_like(original)
    else:
        pinned = problem.name in (problems.UPLOAD_PINNED, problems.DOWNLOAD_PINNED)
        host = torch.zeros(words, dtype=torch.int64, pin_memory=pinned)
        uploading = problem.name in (problems.UPLOAD_PINNED, problems.UPLOAD_PAGEABLE)
        source, target = (host.copy_(original), torch.zeros_like(original)) if uploading else (original, host)
    timing = time_calls(lambda: target.copy_(source, non_blocking=True), device, BUDGET_S)
    wrong = int((target.to(device) != original).count_nonzero()) / words
    # Memory is both read and written, which is how its bandwidth is quoted.
    return timing, original.nbytes * (2 if inside else 1), wrong
