"""Locust the usual way: closed-loop users that each call tritonclient. INPUT_BYTES sets the tensor's size."""

import os
import time

import numpy as np
from locust import User, task
from tritonclient.http import InferenceServerClient, InferInput


class TritonUser(User):
    def on_start(self) -> None:
        size = int(os.environ["INPUT_BYTES"])
        self.triton = InferenceServerClient(self.host)
        self.tensor = InferInput("x", [1, size], "UINT8").set_data_from_numpy(np.ones((1, size), np.uint8))

    @task
    def infer(self) -> None:
        start = time.perf_counter()
        self.triton.infer("null", [self.tensor])
        elapsed_ms = (time.perf_counter() - start) * 1e3
        self.environment.events.request.fire(
            request_type="infer", name="null", response_time=elapsed_ms, response_length=0
        )
