# Untested: this image has never been built. From the repository root:
#   docker build -f examples/Dockerfile -t braid .
# torch's wheel brings the CUDA libraries. Triton needs a C compiler, and KubeRay's probes need wget.
FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/src pip install --no-cache-dir --constraint /src/constraints/cuda.txt /src
RUN useradd --create-home braid
USER braid
WORKDIR /home/braid
