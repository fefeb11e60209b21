# docker build -t opserve .                       the CPU image
# docker build -t opserve:cuda --target cuda .    the same with CuPy and CUDA 13's libraries
ARG PYTHON=python:3.13-slim-bookworm

FROM ${PYTHON} AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/opserve && /opt/opserve/bin/pip install --no-cache-dir --constraint deploy/constraints.txt '.[grpc]'

FROM build AS build-cuda
RUN /opt/opserve/bin/pip install --no-cache-dir --constraint deploy/constraints.txt '.[cuda]'

FROM ${PYTHON} AS base
# tini passes signals on, and reaps what a killed worker leaves behind.
RUN apt-get update && apt-get install --yes --no-install-recommends 'tini=0.19.*' && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home opserve && install --directory --owner 10001 /data /plugins
# Only /data is ever written to. Kernels are compiled at start, since they depend on the host's processor.
# A new volume has no subfolders, so temporary files, such as an unpacked model's, go in /data itself.
ENV PATH=/opt/opserve/bin:$PATH \
    PYTHONDONTWRITEBYTECODE=1 \
    TMPDIR=/data \
    OPSERVE_HOST=0.0.0.0 \
    OPSERVE_PORT=8000 \
    OPSERVE_STORE=/data/store \
    OPSERVE_CACHE_DIR=/data/cache \
    OPSERVE_PLUGIN=/plugins \
    OPSERVE_WARM=1
USER 10001
VOLUME /data
# The second is for gRPC, if you give it as --grpc-port.
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --start-period=60s CMD ["python", "-c", "import os, urllib.request as r; r.urlopen('http://127.0.0.1:%s/readyz' % os.environ['OPSERVE_PORT'])"]
ENTRYPOINT ["tini", "--", "opserve"]
CMD ["serve"]

FROM base AS cuda
COPY --from=build-cuda /opt/opserve /opt/opserve
ENV OPSERVE_DEVICE=cuda \
    CUPY_CACHE_DIR=/data/cache/cupy \
    CUDA_CACHE_PATH=/data/cache/cuda \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS cpu
COPY --from=build /opt/opserve /opt/opserve
