# ../prometheus-adapter.values.yaml derives these metrics from Triton's endpoint. The one that asks for most pods wins.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tritok
  labels:
    app.kubernetes.io/name: tritok
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: tritok
  minReplicas: 1
  maxReplicas: 4
  metrics:
    # Requests that wait for a place in the batch, or for KV cache.
    - type: Pods
      pods:
        metric:
          name: tritok_waiting_requests
        target:
          type: AverageValue
          averageValue: "2"
    # It rises before any request has to wait.
    - type: Pods
      pods:
        metric:
          name: tritok_kv_cache_use
        target:
          type: AverageValue
          averageValue: 700m
  # A pod takes minutes to load, so add them one at a time and give them up slowly.
  behavior:
    scaleUp:
      policies:
        - type: Pods
          value: 1
          periodSeconds: 60
    scaleDown:
      stabilizationWindowSeconds: 600
