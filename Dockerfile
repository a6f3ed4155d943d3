# Three targets: `gpu`, the default, `gpu-1.3` and `cpu`. See docs/deployment.md.
ARG GPU_IMAGE=nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3
ARG TRTLLM_IMAGE=nvcr.io/nvidia/tensorrt-llm/release:1.3.0
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.08-py3
ARG CPU_IMAGE=debian:bookworm-slim

# Triton from NVIDIA's wheel, with the transformers backend.
FROM ${CPU_IMAGE} AS cpu
# Debian drops a package's old versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN if ! command -v python3; then \
      apt-get update \
      && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
      && apt-get install -y --no-install-recommends \
        "libpython$(python3 -c 'import sysconfig; print(sysconfig.get_python_version())')" \
      && rm -rf /var/lib/apt/lists/*; \
    fi \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# The dependencies get a layer of their own, which a change to the source leaves cached.
WORKDIR /opt/tritok
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src/tritok/__init__.py src/tritok/
# An index of CPU builds of torch. Without one, pip takes the CUDA build, which also runs but is gigabytes larger.
ARG TORCH_INDEX_URL=
# constraints.txt holds the versions.
# hadolint ignore=DL3013
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
      pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX_URL" -c constraints.txt torch; \
    fi \
    && pip install --no-cache-dir -c constraints.txt ".[local]"
COPY src src
COPY deploy/entrypoint /usr/local/bin/tritok-entrypoint
RUN pip install --no-cache-dir --no-deps . \
    && chmod 755 /usr/local/bin/tritok-entrypoint \
    && install -d -m 1777 /cache

ENV HOME=/cache HF_HOME=/cache/huggingface USER=tritok
WORKDIR /cache
USER 1000:1000
EXPOSE 8000 8001 8002 9000
HEALTHCHECK --interval=10s --timeout=35s --start-period=30m CMD ["tritok-entrypoint", "health"]
ENTRYPOINT ["tritok-entrypoint"]
CMD ["serve"]

FROM ${TRITON_IMAGE} AS triton

# No image of Triton has TensorRT-LLM 1.3, so this puts Triton into that release's own image. It runs no engines.
# The two images must have the same CUDA and the same Python.
FROM ${TRTLLM_IMAGE} AS gpu-1.3
COPY --from=triton /opt/tritonserver/bin /opt/tritonserver/bin
COPY --from=triton /opt/tritonserver/lib /opt/tritonserver/lib
COPY --from=triton /opt/tritonserver/caches /opt/tritonserver/caches
COPY --from=triton /opt/tritonserver/backends/python /opt/tritonserver/backends/python
# What Triton links to, and the release image lacks. The driver's libraries come only with the GPU.
ARG TRITON_PACKAGES="datacenter-gpu-manager-4-cuda13 libarchive-dev libb64-dev libnuma-dev libre2-dev libxml2-dev"
# hadolint ignore=DL3008,SC2086
RUN apt-get update \
    && apt-get install -y --no-install-recommends $TRITON_PACKAGES \
    && rm -rf /var/lib/apt/lists/* \
    && ldd /opt/tritonserver/bin/tritonserver /opt/tritonserver/backends/python/triton_python_backend_stub >/tmp/links \
    && if grep -P '^\s+(?!libcuda\.|libnvidia-)\S+ => not found' /tmp/links; then \
      echo "tritok: error: Triton lacks these libraries. Choose a TRITON_IMAGE that fits TRTLLM_IMAGE." && exit 1; \
    fi \
    && rm /tmp/links
# The version of Triton in TRITON_IMAGE, by which tritok chooses its workarounds.
ARG TRITON_VERSION=2.72.0
ENV TRITON_SERVER_VERSION=$TRITON_VERSION PATH=/opt/tritonserver/bin:$PATH
# LLM starts its workers through Open MPI, which would refuse to if the container is run as root.
ENV OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 PRTE_ALLOW_RUN_AS_ROOT=1 PRTE_ALLOW_RUN_AS_ROOT_CONFIRM=1

WORKDIR /opt/tritok
COPY pyproject.toml README.md LICENSE deploy/install_beside.py ./
COPY src src
COPY deploy/entrypoint /usr/local/bin/tritok-entrypoint
RUN PIP_NO_CACHE_DIR=1 python3 install_beside.py . \
    && chmod 755 /usr/local/bin/tritok-entrypoint \
    && install -d -m 1777 /cache

ENV HOME=/cache HF_HOME=/cache/huggingface USER=tritok
WORKDIR /cache
USER 1000:1000
EXPOSE 8000 8001 8002 9000
HEALTHCHECK --interval=10s --timeout=35s --start-period=30m CMD ["tritok-entrypoint", "health"]
ENTRYPOINT ["tritok-entrypoint"]
CMD ["serve"]

# NVIDIA's Triton and TensorRT-LLM. Packages are added, and none is changed.
FROM ${GPU_IMAGE} AS gpu
WORKDIR /opt/tritok
COPY pyproject.toml README.md LICENSE deploy/install_beside.py ./
COPY src src
COPY deploy/entrypoint /usr/local/bin/tritok-entrypoint
RUN PIP_NO_CACHE_DIR=1 python3 install_beside.py . \
    && chmod 755 /usr/local/bin/tritok-entrypoint \
    && install -d -m 1777 /cache

# TensorRT-LLM compiles kernels into the home folder, so that is the cache too. User 1000 is NVIDIA's triton-server.
ENV HOME=/cache HF_HOME=/cache/huggingface USER=tritok
WORKDIR /cache
USER 1000:1000
EXPOSE 8000 8001 8002 9000
HEALTHCHECK --interval=10s --timeout=35s --start-period=30m CMD ["tritok-entrypoint", "health"]
ENTRYPOINT ["tritok-entrypoint"]
CMD ["serve"]
