"""MultiStream: one query of eight samples at a time. What is its p99 latency?

locust -f loadgen/multi_stream.py [--headless] [-H URL] [--model NAME] [--batch-sizes 8]
"""

from loadgen.locust_app.wiring import FleetmarkUser, UntilMeasured  # noqa: F401 (Locust finds the shape here)


class MultiStream(FleetmarkUser):
    scenario = "multi-stream"
