# Untested: this image has never been built. From the repository root:
#   docker build -f examples/Dockerfile -t braid .
#   docker run --gpus all --ipc host --ulimit memlock=-1 -p 8000:8000 -v braid-cache:/home/braid/.cache \
#     -e VLLM_API_KEY braid serve zai-org/GLM-5.2-FP8 --tensor-parallel-size 8 --host 0.0.0.0
FROM python:3.12-slim
# torch's wheel brings the CUDA libraries. Triton needs a C compiler, NCCL needs the verbs libraries for RDMA,
# KubeRay's probes need wget, and tini reaps the processes that Ray orphans.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers librdmacm1 wget tini \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/src pip install --no-cache-dir --constraint /src/constraints/cuda.txt /src
# Some clusters, such as GKE, mount the driver under /usr/local/nvidia.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRITON_CACHE_DIR=/home/braid/.cache/triton
RUN useradd --create-home braid && install -d -o braid -g braid /home/braid/.cache
USER braid
WORKDIR /home/braid
EXPOSE 8000
ENTRYPOINT ["tini", "--", "braid"]
CMD ["--help"]
