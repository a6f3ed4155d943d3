# A built engine and its checkpoint, from your volume claim tritok-models:  kubectl apply -k deploy/kubernetes/engine
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: models.yaml
configMapGenerator:
  - name: tritok
    behavior: merge
    literals:
      - TRITOK_MODEL=/models/checkpoint
      - TRITOK_ENGINE=/models/engine
