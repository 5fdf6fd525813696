"""The problem sizes of Baidu Research's DeepBench (github.com/baidu-research/DeepBench, Apache-2.0).

These are its inference-server sets, and the all-reduce sizes of its training set, which has the only ones.
"""

from fleetmark.kernels.problems import Convolution, Gemm, Recurrent

_SMALL, _LARGE = (1, 2, 4), (1500, 3000, 6000)

# Weights (m, k), and the sizes of the batch-like axis that each is run at.
_GEMMS = (
    ([(m, k) for m in (35, 5124) for k in (2048, 2560)], (700, 1500)),
    ([(1024, 512)], (700,)),
    ([(m, k) for m in (512, 1024) for k in (512, 500_000)], _SMALL),
    ([(m, k) for m in (512, 1024) for k in (1536, 2048, 2560, 2816)], _LARGE),
    ([(3 * k, k) for k in (1024, 1536, 2048, 2560, 2816)], _SMALL + _LARGE),
)
GEMMS = [Gemm(m, n, k) for weights, batches in _GEMMS for m, k in weights for n in batches]

# For each tuple of batch sizes: channels, height, width, filters, filter height, filter width, padding, stride.
# Two layers occur twice, and one pads a 1x1 filter by 3, as in DeepBench.
_CONVOLUTIONS = {
    (1, 2, 4): [(1, 161, 700, 32, 5, 20, 0, 2), (32, 79, 341, 32, 5, 10, 0, 2)],
    (1,): [
        (1, 48, 480, 16, 3, 3, 1, 1), (16, 24, 240, 32, 3, 3, 1, 1), (32, 12, 120, 64, 3, 3, 1, 1),
        (64, 6, 60, 128, 3, 3, 1, 1), (3, 108, 108, 64, 3, 3, 1, 2), (64, 54, 54, 64, 3, 3, 1, 1),
        (128, 27, 27, 128, 3, 3, 1, 1), (128, 14, 14, 256, 3, 3, 1, 1), (256, 7, 7, 512, 3, 3, 1, 1),
    ],
    (1, 2): [
        (3, 224, 224, 64, 3, 3, 1, 1), (64, 112, 112, 128, 3, 3, 1, 1), (128, 56, 56, 256, 3, 3, 1, 1),
        (256, 28, 28, 512, 3, 3, 1, 1), (512, 14, 14, 512, 3, 3, 1, 1), (512, 7, 7, 512, 3, 3, 1, 1),

        (3, 224, 224, 64, 7, 7, 3, 2), (192, 28, 28, 32, 5, 5, 2, 1), (192, 28, 28, 64, 1, 1, 0, 1),
        (512, 14, 14, 48, 5, 5, 2, 1), (512, 14, 14, 192, 1, 1, 0, 1), (832, 7, 7, 256, 1, 1, 0, 1),
        (832, 7, 7, 128, 5, 5, 2, 1),

        (64, 56, 56, 64, 3, 3, 1, 1), (64, 56, 56, 256, 1, 1, 0, 2), (128, 28, 28, 128, 3, 3, 1, 1),
        (128, 28, 28, 512, 1, 1, 0, 2), (256, 14, 14, 256, 1, 1, 0, 1), (256, 14, 14, 256, 3, 3, 1, 1),
        (256, 14, 14, 1024, 1, 1, 0, 2), (512, 7, 7, 512, 1, 1, 0, 1), (2048, 7, 7, 512, 1, 1, 3, 2),

        (1, 161, 700, 64, 5, 5, 1, 2), (64, 80, 350, 64, 3, 3, 1, 1), (64, 80, 350, 128, 5, 5, 1, 2),
        (128, 40, 175, 128, 3, 3, 1, 1), (128, 40, 175, 256, 5, 5, 1, 2), (256, 20, 84, 256, 3, 3, 1, 1),
        (256, 20, 84, 512, 5, 5, 1, 2), (512, 10, 42, 512, 3, 3, 1, 1),

        (64, 112, 112, 64, 1, 1, 0, 1), (64, 56, 56, 256, 1, 1, 0, 1), (256, 56, 56, 64, 1, 1, 0, 1),
        (256, 56, 56, 128, 1, 1, 0, 2), (128, 28, 28, 512, 1, 1, 0, 1), (512, 28, 28, 128, 1, 1, 0, 1),
        (512, 28, 28, 256, 1, 1, 0, 2), (256, 14, 14, 1024, 1, 1, 0, 1), (512, 28, 28, 1024, 1, 1, 0, 2),
        (1024, 14, 14, 256, 1, 1, 0, 1), (256, 14, 14, 1024, 1, 1, 0, 1), (1024, 14, 14, 512, 1, 1, 0, 2),
        (512, 7, 7, 512, 3, 3, 1, 1), (512, 7, 7, 2048, 1, 1, 0, 1), (1024, 14, 14, 2048, 1, 1, 0, 2),
        (2048, 7, 7, 512, 1, 1, 0, 1),
    ],
}  # fmt: skip
CONVOLUTIONS = [
    Convolution(batch, *layer)
    for batches, layers in _CONVOLUTIONS.items()
    for layer in layers
    for batch in batches
]

# Cell, hidden widths and lengths. Each is run at batch sizes 1, 2 and 4.
_RECURRENT = (
    ("lstm", (256,), (150,)),
    ("lstm", (512, 1024, 2048), (25,)),
    ("lstm", (1536,), (50,)),
    ("gru", (512,), (1,)),
    ("gru", (1024,), (1500,)),
    ("gru", (1536, 2048, 2560, 2816), (187, 375, 750, 1500)),
)
RECURRENT = [
    Recurrent(cell, hidden, batch, steps)
    for cell, widths, lengths in _RECURRENT
    for hidden in widths
    for steps in lengths
    for batch in _SMALL
]

ALL_REDUCE_ELEMENTS = (100_000, 3_097_600, 4_194_304, 6_553_600, 16_777_217, 38_360_000, 64_500_000)
