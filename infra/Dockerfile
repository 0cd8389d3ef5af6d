# One image for the worker, Prefect's server and MLflow's server, so that their versions agree.
FROM python:3.14-slim

# Triton, which runs the GPU's fused layers, needs a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists

# For GPUs, build with --build-arg TORCH_INDEX=https://pypi.org/simple
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# constraints.txt pins the versions that the tests run with. stepsift uses private APIs of some of them.
COPY constraints.txt /src/
RUN pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" --constraint /src/constraints.txt torch

COPY pyproject.toml README.md LICENSE /src/
COPY stepsift /src/stepsift
COPY flows /src/flows
COPY tasks /src/tasks
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[team,ray]" && rm -r /src

# stepsift turns these off for itself. The two servers run without it.
ENV DO_NOT_TRACK=1 \
    DVC_NO_ANALYTICS=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    RAY_USAGE_STATS_ENABLED=0

# The worker writes into a directory of the host, so this should be that directory's owner.
ARG UID=1000
RUN useradd --create-home --uid "$UID" stepsift
USER stepsift
WORKDIR /home/stepsift
