"""Offline: all work is available at once. How many samples a second does the server do?

locust -f loadgen/offline.py [--headless] [-H URL] [--model NAME] [--batch-sizes 1,8,32]
"""

from loadgen.locust_app.wiring import FleetmarkUser, UntilMeasured  # noqa: F401 (Locust finds the shape here)


class Offline(FleetmarkUser):
    scenario = "offline"
