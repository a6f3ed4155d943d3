apiVersion: v2
name: tritok
description: OpenAI's and Anthropic's APIs on Triton and TensorRT-LLM
type: application
version: 0.2.0
appVersion: 0.2.0
