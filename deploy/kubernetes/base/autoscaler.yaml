# ../prometheus-adapter.values.yaml derives these metrics from Triton's endpoint. The targets are placeholders: set each
# to about 70% of what one pod sustains. A target above that capacity is never reached, so nothing would scale.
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
    - type: Pods
      pods:
        metric:
          name: tritok_output_tokens_per_second
        target:
          type: AverageValue
          averageValue: "1000"
    - type: Pods
      pods:
        metric:
          name: tritok_input_tokens_per_second
        target:
          type: AverageValue
          averageValue: "10000"
  # A pod takes minutes to load, so add them one at a time and give them up slowly.
  behavior:
    scaleUp:
      policies:
        - type: Pods
          value: 1
          periodSeconds: 60
    scaleDown:
      stabilizationWindowSeconds: 600
