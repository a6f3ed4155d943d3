# A Hugging Face model on the llmapi backend:  kubectl apply -k deploy/kubernetes/base
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
images:
  # Where you pushed the Dockerfile's gpu target.
  - name: tritok
    newName: registry.example/tritok
    newTag: gpu
configMapGenerator:
  # The entry point's variables. A change rolls the pods.
  - name: tritok
    literals:
      - TRITOK_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      # For requests without max_tokens, each of which would reserve KV cache for the model's whole window.
      - TRITOK_MAX_TOKENS=4096
      - 'TRITOK_LLM_ARGS={"enable_chunked_prefill": true}'
