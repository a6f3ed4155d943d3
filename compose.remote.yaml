# NVIDIA's unmodified image on the GPUs, with tritok on the CPU in front:  docker compose -f compose.remote.yaml up
name: tritok

services:
  tritok:
    extends:
      file: compose.cpu.yaml
      service: tritok
    environment:
      TRITOK_MODEL: ${TRITOK_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      TRITOK_BACKEND: remote
      TRITOK_ENGINE_URL: http://engine:8000
    # It answers 503 while the engine loads.
    depends_on: [engine]

  # It has no authentication, so it publishes no port.
  engine:
    image: ${TRITOK_TRTLLM_IMAGE:-nvcr.io/nvidia/tensorrt-llm/release:1.3.0}
    command: >-
      trtllm-serve "${TRITOK_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --host 0.0.0.0 --port 8000
      --extra_llm_api_options /etc/llm.yaml ${TRITOK_ENGINE_OPTIONS:-}
    configs:
      - source: llm
        target: /etc/llm.yaml
    environment:
      HF_TOKEN:
      TRTLLM_NO_USAGE_STATS: ${TRTLLM_NO_USAGE_STATS:-1}
    volumes:
      - engine-cache:/root/.cache
      # An adapter is named by its path, so both containers have the models in the same place.
      - ${TRITOK_MODELS_DIR:-no-models}:/models:ro
    init: true
    shm_size: ${TRITOK_SHM_SIZE:-2gb}
    ulimits:
      memlock: -1
      stack: 67108864
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${TRITOK_GPUS:-all}
              capabilities: [gpu]

configs:
  llm:
    content: |
      guided_decoding_backend: xgrammar
      enable_iter_perf_stats: true
      ${TRITOK_ENGINE_YAML:-}

volumes:
  cache:
  engine-cache:
  no-models:
