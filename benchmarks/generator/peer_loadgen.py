"""The usual harness: MLCommons LoadGen issuing queries to tritonclient's asyncio client.

python peer_loadgen.py URL INPUT_BYTES QPS BOUND_MS SECONDS FOLDER    (QPS 0 is Offline)
"""

import asyncio
import sys
import threading

import mlperf_loadgen as lg
import numpy as np
from tritonclient.http import InferInput
from tritonclient.http.aio import InferenceServerClient

OFFLINE_IN_FLIGHT = 32


async def main(url: str, input_bytes: int, qps: float, bound_ms: float, seconds: float, folder: str) -> None:
    loop, queue = asyncio.get_running_loop(), asyncio.Queue()
    client = InferenceServerClient(url, conn_limit=4096)
    tensor = InferInput("x", [1, input_bytes], "UINT8").set_data_from_numpy(
        np.ones((1, input_bytes), np.uint8)
    )

    async def answer() -> None:
        while True:
            sample = await queue.get()
            await client.infer("null", [tensor])
            lg.QuerySamplesComplete([lg.QuerySampleResponse(sample, 0, 0)])

    def enqueue(samples: list[int]) -> None:
        for sample in samples:
            queue.put_nowait(sample)

    settings = lg.TestSettings()
    settings.mode = lg.TestMode.PerformanceOnly
    settings.scenario = lg.TestScenario.Server if qps else lg.TestScenario.Offline
    settings.server_target_qps, settings.server_target_latency_ns = qps or 1, int(bound_ms * 1e6)
    settings.offline_expected_qps, settings.min_duration_ms = 10_000, int(seconds * 1000)
    log = lg.LogSettings()
    log.log_output.outdir, log.enable_trace = folder, False
    sut = lg.ConstructSUT(
        lambda batch: loop.call_soon_threadsafe(enqueue, [s.id for s in batch]), lambda: None
    )
    library = lg.ConstructQSL(1024, 1024, lambda _: None, lambda _: None)
    await client.infer("null", [tensor])
    tasks = [asyncio.create_task(answer()) for _ in range(4096 if qps else OFFLINE_IN_FLIGHT)]
    test = threading.Thread(target=lg.StartTestWithLogSettings, args=(sut, library, settings, log))
    test.start()
    await asyncio.to_thread(test.join)
    for task in tasks:
        task.cancel()
    await client.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), *map(float, sys.argv[3:6]), sys.argv[6]))
