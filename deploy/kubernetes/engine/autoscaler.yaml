# The same as ../base/autoscaler.yaml, on the metrics of NVIDIA's C++ backend.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tritok
spec:
  metrics:
    # Requests that the engine has taken in, and has no room to run.
    - type: Pods
      pods:
        metric:
          name: trtllm_waiting_requests
        target:
          type: AverageValue
          averageValue: "2"
    # The engine does not count its queue. That forms once this share of its places is 1.
    - type: Pods
      pods:
        metric:
          name: trtllm_active_share
        target:
          type: AverageValue
          averageValue: 700m
    # It rises before any request has to wait.
    - type: Pods
      pods:
        metric:
          name: trtllm_kv_cache_use
        target:
          type: AverageValue
          averageValue: 700m
