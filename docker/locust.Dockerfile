# The load generator: Fleetmark's base install, without torch.
FROM python:3.12-slim-bookworm

WORKDIR /fleetmark
COPY pyproject.toml README.md ./
COPY exporters exporters
COPY fleetmark fleetmark
COPY loadgen loadgen
COPY scenarios scenarios
# Editable, so that the locustfiles named on the command line and the modules they import are one copy.
RUN pip install --no-cache-dir --editable . && mkdir results

COPY docker/start_locust.sh /usr/local/bin/
ENTRYPOINT ["sh", "/usr/local/bin/start_locust.sh"]
