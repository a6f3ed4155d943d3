# On a GPU:    docker compose up
# On 1.3:      TRITOK_TARGET=gpu-1.3 docker compose up
# On the CPU:  docker compose -f compose.cpu.yaml up
# The variables come from the shell or from .env. docs/deployment.md lists them.
name: tritok

services:
  tritok:
    image: tritok:${TRITOK_TARGET:-gpu}
    pull_policy: build
    build:
      context: .
      target: ${TRITOK_TARGET:-gpu}
      args:
        GPU_IMAGE: ${TRITOK_GPU_IMAGE:-nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3}
        TRTLLM_IMAGE: ${TRITOK_TRTLLM_IMAGE:-nvcr.io/nvidia/tensorrt-llm/release:1.3.0}
        TRITON_IMAGE: ${TRITOK_TRITON_IMAGE:-nvcr.io/nvidia/tritonserver:26.08-py3}
    environment:
      TRITOK_MODEL:
      TRITOK_REVISION:
      TRITOK_ENGINE:
      TRITOK_ENGINE_URL:
      TRITOK_BACKEND:
      TRITOK_MODEL_REPOSITORY:
      TRITOK_LLM_ARGS:
      TRITOK_ENGINE_PARAMS:
      TRITOK_LORA:
      # For requests without max_tokens, each of which would reserve KV cache for the model's whole window.
      TRITOK_MAX_TOKENS: ${TRITOK_MAX_TOKENS:-4096}
      TRITOK_REQUEST_DEFAULTS:
      TRITOK_OPTIONS:
      TRITOK_SKIP_VERSION_CHECK:
      TRITOK_RUNTIME_VERSION:
      TRITOK_API_KEY:
      TRITOK_API_KEYS:
      TRITOK_TLS_CERT:
      TRITOK_TLS_KEY:
      TRITOK_ACCESS_LOG:
      TRITOK_ALLOWED_ORIGINS:
      TRITOK_SERVED_MODEL_NAME:
      TRITOK_GATEWAY_WORKERS:
      TRITOK_STORE:
      # A key would keep Triton on the container's own loopback. Here `ports` decides who reaches it.
      TRITOK_TRITON_HOST: 0.0.0.0
      TRITOK_HTTP_PORT:
      TRITOK_GRPC_PORT:
      TRITOK_METRICS_PORT:
      TRITOK_OPENAI_PORT:
      HF_TOKEN:
      TRTLLM_NO_USAGE_STATS:
    # The API key guards only the gateway, so that has an address of its own.
    ports:
      - ${TRITOK_BIND:-127.0.0.1}:${TRITOK_HTTP_PORT:-8000}:${TRITOK_HTTP_PORT:-8000}
      - ${TRITOK_BIND:-127.0.0.1}:${TRITOK_GRPC_PORT:-8001}:${TRITOK_GRPC_PORT:-8001}
      - ${TRITOK_BIND:-127.0.0.1}:${TRITOK_METRICS_PORT:-8002}:${TRITOK_METRICS_PORT:-8002}
      - ${TRITOK_OPENAI_BIND:-127.0.0.1}:${TRITOK_OPENAI_PORT:-9000}:${TRITOK_OPENAI_PORT:-9000}
    volumes:
      - cache:/cache
      - ${TRITOK_MODELS_DIR:-no-models}:/models:ro
    user: ${TRITOK_USER:-1000:1000}
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    # Tensors travel to the Python models through /dev/shm, and so do NCCL's messages between ranks.
    shm_size: ${TRITOK_SHM_SIZE:-2gb}
    # No `stack` here: NVIDIA's usual 64 MiB would cap the larger stack that tritok gives Triton.
    ulimits:
      memlock: -1
    healthcheck:
      test: [CMD, tritok-entrypoint, health]
      interval: 10s
      timeout: 35s
      start_period: 30m
    # The server exits when a model's process dies.
    restart: unless-stopped
    # Streams get 30 seconds to finish.
    stop_grace_period: 45s
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${TRITOK_GPUS:-all}
              capabilities: [gpu]

volumes:
  cache:
  # Stays empty. It stands in for TRITOK_MODELS_DIR, where a default folder would be created and owned by root.
  no-models:
