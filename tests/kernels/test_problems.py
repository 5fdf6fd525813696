from collections import Counter

import pytest

from fleetmark.kernels import deepbench
from fleetmark.kernels.plan import plan_tasks
from fleetmark.kernels.problems import Convolution, Gemm, Recurrent


@pytest.mark.parametrize(
    ("problems", "count", "distinct", "flops"),
    [  # The sums are those of the sizes in DeepBench's headers.
        (deepbench.GEMMS, 75, 75, 1_797_432_942_592),
        (deepbench.CONVOLUTIONS, 107, 103, 86_883_119_872),
        (deepbench.RECURRENT, 69, 69, 2_565_495_324_672),
    ],
)
def test_the_sets_are_deepbenchs(problems, count, distinct, flops):
    assert (len(problems), len({problem.name for problem in problems})) == (count, distinct)
    assert sum(problem.flops for problem in problems) == flops


@pytest.mark.parametrize(
    ("problem", "time_ms", "tflops"),
    [
        (Gemm(5124, 700, 2048), 0.46, 31.94),
        (Convolution(4, 32, 79, 341, 32, 5, 10, 0, 2), 0.29, 9.03),
        (Recurrent("lstm", 1536, 4, 50), 6.93, 0.55),
        (Recurrent("gru", 2816, 1, 1500), 350.62, 0.20),
    ],
)
def test_operation_counts_give_deepbenchs_published_rates(problem, time_ms, tflops):
    assert problem in deepbench.GEMMS + deepbench.CONVOLUTIONS + deepbench.RECURRENT
    assert problem.flops / time_ms / 1e9 == pytest.approx(tflops, rel=0.02)


def test_a_gpu_gets_every_problem_in_every_precision_with_the_ceilings_first():
    assert list(Counter(task.problem.kind for task in plan_tasks(1)).items()) == [
        ("matrix", 6),
        ("copy", 5),
        ("gemm", 75 * 5),
        ("conv", 107 * 3),
        ("rnn", 69 * 3),
        ("all-reduce", 7),
    ]


def test_a_cpu_gets_fp32_unless_more_is_asked_for():
    assert {task.precision for task in plan_tasks(0, kinds=["matrix", "gemm"])} == {"fp32"}
    assert [task.precision for task in plan_tasks(0, kinds=["matrix"], precisions=["bf16"])] == ["bf16"]


def test_the_quick_set_is_part_of_the_whole_so_the_two_can_be_compared():
    quick = plan_tasks(1, quick=True)
    assert set(quick) < set(plan_tasks(1))
    assert len({task.problem.kind for task in quick}) == 6


@pytest.mark.parametrize(
    ("gpus", "processes", "expected"),
    [(0, None, ("gloo", 2)), (1, None, ("gloo", 2)), (4, None, ("nccl", 4)), (4, 3, ("gloo", 3))],
)
def test_all_reduce_uses_nccl_only_over_several_gpus(gpus, processes, expected):
    tasks = plan_tasks(gpus, kinds=["all-reduce"], processes=processes)
    assert {(task.problem.backend, task.problem.ranks) for task in tasks} == {expected}
