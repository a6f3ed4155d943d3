# Two targets: `gpu`, the default, and `cpu`. See docs/deployment.md.
ARG GPU_IMAGE=nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3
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
