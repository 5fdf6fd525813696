"""The simulator against cases worked by hand, and against queueing theory."""

from itertools import repeat

import numpy as np
import pytest

from loadgen.core import status
from loadgen.core.server_settings import Settings
from loadgen.core.sut import Load
from loadgen.plan.steps import make_steps
from loadgen.sim.batcher import Batcher
from loadgen.sim.model import SimulatedServer
from loadgen.sim.sharing import serve_sharing
from loadgen.sim.sut import SimulatedModel, SimulatedSut
from loadgen.sim.unsteady import Unsteady
from loadgen.workload.fit import fit

MS = 1_000_000


def prepared(settings, service_ms, batch_size=1, seed=0, **more):
    sut = SimulatedSut(SimulatedModel(settings, service_ms, **more), seed)
    sut.prepare(fit(make_steps(None, {})[0], sut.describe), batch_size)
    return sut


@pytest.mark.parametrize(
    ("instances", "delay", "due", "finished"),
    [
        (1, 0, [0, 1, 2, 3, 4], [10, 24, 24, 24, 34]),  # what gathers during one batch forms the next
        (1, 5, [0, 1, 20], [17, 17, 35]),  # a batch that is not full waits out the delay
        (1, 5, [0, 1, 2], [16, 16, 16]),  # a full one does not
        (2, 0, [0, 1, 2, 3], [10, 11, 22, 22]),
    ],
)
def test_batches_worked_by_hand(instances, delay, due, finished):
    assert Batcher(instances, [0, 10, 12, 14], delay, repeat(1.0)).serve(due).finished.tolist() == finished


@pytest.mark.parametrize(
    ("due", "fixed_shapes", "batched"),
    [
        ([0, 3, 8], False, [1, 2, 2]),
        ([0, 3, 8], True, [1, 1, 1]),  # the second batch closed at 5, though it started only at 12
        ([0, 3, 8, 9, 10], True, [1, 3, 3, 3, 1]),  # a whole batch's worth of queries reopens it
        ([0, 3, 6, 13, 14], True, [1, 1, 2, 2, 1]),  # one that is overdue when it is begun takes one more
    ],
)
def test_under_a_queue_delay_a_waiting_batch_of_fixed_shapes_is_closed(due, fixed_shapes, batched):
    batcher = Batcher(1, [0, 10, 12, 14], 2, repeat(1.0), fixed_shapes=fixed_shapes)
    assert batcher.serve(due).batched.tolist() == batched


@pytest.mark.parametrize("cv", [0, 0.5])
def test_the_mean_wait_is_that_of_pollaczek_and_khinchine(cv):
    trial = prepared(Settings(1, 0, None), {1: 2}, service_cv=cv).run(Load(600, 1, 60, qps=350))
    assert trial.server.figures.queue_ms == pytest.approx(2 * 0.7 / (1 - 0.7) * (1 + cv**2) / 2, rel=0.04)
    assert trial.server.figures.compute_infer_ms == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("instances", [1, 3])
def test_the_quick_way_for_lone_queries_gives_the_same_times(instances):
    due = np.sort(np.random.default_rng(0).integers(3000, size=250 * instances))
    batcher = Batcher(instances, [0, 10], 0, repeat(1.0))
    assert np.array_equal(batcher.serve_open(due).finished, batcher.serve(due.tolist()).finished)


@pytest.mark.parametrize(("start_s", "end_s"), [(0, 0.5), (0.9, 1.7), (1.1, 1.8), (1.4, 1.9), (7.9, 8.7)])
def test_work_stands_still_during_a_pause(start_s, end_s):
    unsteady = Unsteady(300, 1, 7)
    end_ns = unsteady.to_wall_ns(unsteady.to_server_ns(np.array(round(start_s * 1e9))) + 500_000_000)
    assert end_ns == round(end_s * 1e9)


def test_a_saturated_batcher_runs_full_batches_of_whole_queries():
    sut = prepared(Settings(2, 16, 100), {1: 2, 16: 17}, batch_size=5)
    trial = sut.run(Load(60, 1, 60, concurrency=24))
    assert trial.server.figures.executed_batch_size == 15
    assert trial.records.qps == pytest.approx(2 * 3 / 0.016)
    assert sut.elapsed_s == pytest.approx(60, abs=0.2)


def test_overhead_adds_to_the_latency_and_takes_no_instance():
    sut = prepared(Settings(1, 0, None), {1: 2}, overhead_ms=3)
    assert set(sut.run(Load(1, 1, 60, concurrency=1)).records.latency_ns) == {5_000_000}
    assert sut.run(Load(10, 1, 60, concurrency=4)).records.qps == pytest.approx(500, rel=0.001)


def test_a_query_that_takes_too_long_times_out():
    records = prepared(Settings(1, 0, None), {1: 400}).run(Load(0, 1, 1, concurrency=4)).records
    assert records.status.tolist() == [status.OK, status.OK, status.TIMED_OUT, status.TIMED_OUT]
    assert records.duration_s == 1


def test_the_seed_decides_everything():
    def done(seed):
        sut = prepared(Settings(2, 8, 500), {1: 2, 8: 5}, seed=seed, service_cv=0.3)
        return sut.run(Load(1, 1, 60, qps=1000)).records.done

    assert np.array_equal(done(1), done(1))
    assert not np.array_equal(done(1), done(2))


def test_models_get_the_gpu_in_turns():
    batchers = [Batcher(1, [0, MS], 0, repeat(1.0), None, [0, ms * MS]) for ms in (10, 3)]
    long, short = serve_sharing(batchers, [np.array([0]), np.array([MS])])
    assert (long.finished[0], short.finished[0]) == (14_400_000, 8_300_000)  # after four switches, and three


def test_a_model_that_shares_with_an_idle_one_is_served_as_if_alone():
    due = np.sort(np.random.default_rng(0).integers(200 * MS, size=300))
    batcher = Batcher(3, [0, MS, MS, 2 * MS], MS // 2, repeat(1.0), None, [0, MS, 3 * MS, 3 * MS])
    shared, _ = serve_sharing([batcher, batcher], [due, due[:0]])
    assert np.array_equal(shared.finished, batcher.serve_open(due).finished)


def test_a_turn_ends_with_its_batch_though_another_is_waiting():
    batcher = Batcher(2, [0, 0], 0, repeat(1.0), None, [0, MS // 2])
    first, second = serve_sharing([batcher, batcher], [np.array([0, 0]), np.array([0])])
    assert [*first.finished, *second.finished] == [500_000, 1_700_000, 1_100_000]


@pytest.mark.parametrize("beside_another", [False, True])
@pytest.mark.parametrize(("steady", "finished_ms"), [(True, 12), (False, 22)])
def test_noise_spares_a_steady_device(steady, finished_ms, beside_another):
    batcher = Batcher(1, [0, MS], 0, repeat(2.0), None, [0, 10 * MS], steady_device=steady)
    dues = [np.array([0]), np.array([], np.int64)][: 1 + beside_another]
    assert serve_sharing([batcher] * len(dues), dues)[0].finished[0] == finished_ms * MS


def test_an_instance_is_busy_releasing_queries_that_are_answered():
    server = SimulatedServer([SimulatedModel(Settings(1, 4, 0), {1: 10, 4: 10}, release_ms=1)], 1)
    done_ns = server.done_ns(*server.serve_open(np.zeros(5, np.int64)))
    assert (done_ns / MS).tolist() == [7, 7, 7, 7, 20]


def test_no_response_comes_before_its_batch_began():
    server = SimulatedServer([SimulatedModel(Settings(1, 4, 0), {1: 1, 4: 4}, 1.5, release_ms=1)], 1)
    served, which = server.serve_open(np.zeros(400, np.int64))
    assert (server.done_ns(served, which) >= served.started).all()


def test_only_times_of_one_size_stay_level_at_a_lesser_slope():
    model = SimulatedModel(Settings(1, 4, 0), {1: 2}, device_ms={1: 4, 2: 6})
    fast, likely = model.extended(4, 0.5), model.extended(4)
    assert (fast.service_ms, fast.device_ms[4]) == ({1: 2}, pytest.approx(8))
    assert (likely.service_ms[4], likely.device_ms[4]) == pytest.approx((8, 10))
