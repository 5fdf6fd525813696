"""Everything that imports Locust, which patches the standard library. Only locustfiles import this."""
