# The same service without a GPU:  docker compose -f compose.cpu.yaml up
name: tritok

services:
  tritok:
    extends:
      file: compose.yaml
      service: tritok
    image: tritok:cpu
    build:
      target: cpu
      args: !override
        CPU_IMAGE: ${TRITOK_CPU_IMAGE:-debian:bookworm-slim}
        TORCH_INDEX_URL: ${TRITOK_TORCH_INDEX_URL:-}
    ulimits: !reset {}
    deploy: !reset {}

volumes:
  cache:
  no-models:
