# docker build -t preheat .                            for CPUs
# docker build -t preheat:cuda --target cuda .         for NVIDIA GPUs
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE} AS sources
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt PATH=/opt/preheat/bin:$PATH
RUN python3 -m venv /opt/preheat
COPY constraints.txt /src/

# Torch goes in before the sources, so that a change to them does not fetch it again.
FROM sources AS build-cpu
ARG CPU_TORCH_OPTIONS="--index-url https://download.pytorch.org/whl/cpu"
RUN pip install --no-deps ${CPU_TORCH_OPTIONS} torch
COPY . /src
RUN pip install "/src[postgres]"

# The default build of torch brings the CUDA libraries and Triton. The driver comes from the host.
FROM sources AS build-cuda
RUN pip install torch
COPY . /src
RUN pip install "/src[postgres]"

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --create-home preheat \
    && install -d -o preheat -g preheat -m 700 /data \
    && install -d -o preheat -g preheat /models
# Compiled kernels go beside the models, so that they outlive the container.
ENV PATH=/opt/preheat/bin:$PATH \
    HF_HOME=/models/huggingface XDG_CACHE_HOME=/models/cache TRITON_CACHE_DIR=/models/cache/triton \
    PREHEAT_DATA_DIR=/data PREHEAT_HOST=0.0.0.0 PREHEAT_PORT=8000 PREHEAT_GENERATE_API_KEY=true
WORKDIR /home/preheat
VOLUME ["/models", "/data"]
EXPOSE 8000
# The first start downloads a model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m \
    CMD ["python3", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['PREHEAT_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["preheat"]
CMD ["serve"]

# Triton compiles a small C launcher at run time. Numba needs no compiler.
FROM runtime AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# Some platforms, such as GKE, mount the driver in /usr/local/nvidia and leave the paths to the image.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
COPY --from=build-cuda /opt/preheat /opt/preheat
USER 10001

FROM runtime AS cpu
COPY --from=build-cpu /opt/preheat /opt/preheat
USER 10001
