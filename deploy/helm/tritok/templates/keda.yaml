{{- with .Values.keda }}
{{- if .enabled }}
{{- $job := include "tritok.job" $ }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "tritok.name" $ }}
  labels: {{- include "tritok.labels" $ | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ include "tritok.name" $ }}
  minReplicaCount: {{ int $.Values.replicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  # KEDA divides each sum by the number of pods. The cache fills before any request has to wait.
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ quote .prometheusUrl }}
        query: 'sum(tritok_engine_requests{ {{- $job }},state="waiting"})'
        threshold: {{ quote .waitingRequests }}
    - type: prometheus
      metadata:
        serverAddress: {{ quote .prometheusUrl }}
        query: 'sum(tritok_engine_kv_cache_use{ {{- $job -}} })'
        threshold: {{ quote .kvCacheUse }}
  # A pod takes minutes to load, so add them one at a time and give them up slowly.
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60
          policies:
            - {type: Pods, value: 1, periodSeconds: 60}
        scaleDown:
          stabilizationWindowSeconds: 600
{{- end }}
{{- end }}
