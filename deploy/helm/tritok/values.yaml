# docs/deployment.md has examples. values.schema.json refuses a key that is not here.

# A Hugging Face id, or a folder under /models.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# For a Hugging Face id. Give a commit, or pods that start on different days may load different weights.
revision: ""
servedModelName: ""
# llmapi and tensorrtllm run on GPUs. remote, transformers and echo run on CPUs.
backend: llmapi
# llmapi: arguments for tensorrt_llm.LLM. enable_chunked_prefill is true unless you set it.
llmArgs: {}
# tensorrtllm: the engine's folder under /models, and parameters of NVIDIA's backend.
engine: ""
engineParams: {}
# remote: the address of trtllm-serve.
engineUrl: ""
# Adapters, as NAME: folder under /models.
lora: {}
# For requests without max_tokens, each of which would reserve KV cache for the model's whole window. 0 allows that.
maxTokens: 4096
# More options for `tritok serve`, such as --max-requests=256.
extraArgs: []

image:
  # Where you pushed the Dockerfile's target.
  repository: registry.example/tritok
  # gpu or cpu by default, to fit the backend. For TensorRT-LLM 1.3, give the tag of the target gpu-1.3.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2
# For each pod, one to a rank. By default 1, or 0 for a backend that runs on CPUs.
gpus: null
# Merged over requests of 4 CPUs and 16Gi, or of 2 CPUs and 4Gi for a backend that runs on CPUs.
resources: {}
# /dev/shm carries tensors to the Python models, and NCCL's messages between ranks.
sharedMemory: 2Gi
# A volume claim to mount read-only as /models, and one to keep downloads and compiled kernels in.
modelsClaim: ""
cacheClaim: ""

# How long a pod's requests may run once it is told to stop. It leaves as soon as they end.
drainSeconds: 300
# How long a pod may take to download and load the model.
startupSeconds: 1800
rollout:
  # Whether a new pod starts before an old one stops, which takes a spare GPU.
  # By default it does if there is only one replica, or if pods need no GPU.
  surge: null
  # Gives routers the time to find a new pod before the next old one leaves.
  minReadySeconds: 15

auth:
  # false lets anyone who reaches the gateway generate.
  enabled: true
  # A Secret whose keys.yaml maps names to keys. Without one, the chart makes a key named default.
  existingSecret: ""
tls:
  # A Secret of the type kubernetes.io/tls, for the gateway.
  existingSecret: ""

service:
  type: ClusterIP
  port: 9000
  annotations: {}

# A second Service, always internal, for Triton's HTTP and gRPC ports. They check no key.
triton:
  enabled: false

# Lets every replica continue a stored response.
store:
  enabled: false
  # A Secret whose `url` names your own Valkey or Redis. Without one, the chart runs a Valkey that keeps nothing on disk.
  existingSecret: ""
  image: docker.io/valkey/valkey:8.1
  maxMemoryMiB: 1024

# An InferencePool and its HTTPRoute. Install the endpoint picker separately.
inferencePool:
  enabled: false
  picker:
    # Its Service. By default, the pool's name with -epp.
    name: ""
    port: 9002
    failureMode: FailOpen
  # The Gateways that take the route.
  parentRefs:
    - name: inference-gateway
  hostnames: []

# KEDA adds a pod when either average passes its target. `replicas` is the least number.
keda:
  enabled: false
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090
  maxReplicas: 4
  waitingRequests: 2
  kvCacheUse: 0.7

# For the Prometheus operator. `labels` are those by which your Prometheus selects such objects.
# keda and alerts turn the PodMonitor on too, since they read its series.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: true
  labels:
    grafana_dashboard: "1"

networkPolicy:
  enabled: false
  # The peers that may reach each kind of port; an empty list admits none. By default, the namespace's own pods reach
  # the gateway. Add your router and your Prometheus.
  gateway:
    - podSelector: {}
  triton: []

# These go into the pod as they are. HF_TOKEN belongs in env or envFrom.
env: []
envFrom: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  seccompProfile:
    type: RuntimeDefault
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
serviceAccountName: ""
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
