# A built engine and its checkpoint, from your volume claim tritok-models:  kubectl apply -k deploy/kubernetes/engine
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: models.yaml
  - path: autoscaler.yaml
configMapGenerator:
  - name: tritok
    behavior: merge
    literals:
      - TRITOK_MODEL=/models/checkpoint
      - TRITOK_ENGINE=/models/engine
      - TRITOK_ENGINE_PARAMS=kv_cache_free_gpu_mem_fraction=0.9
      # Those are only for llmapi.
      - TRITOK_LLM_ARGS=
