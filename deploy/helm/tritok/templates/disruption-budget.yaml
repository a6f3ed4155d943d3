apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tritok.name" . }}
  labels: {{- include "tritok.serverLabels" . | nindent 4 }}
spec:
  {{- if gt (int .Values.replicas) 1 }}
  maxUnavailable: 1
  {{- else }}
  # Evicting the only pod would be an outage.
  minAvailable: 1
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tritok.serverLabels" . | nindent 6 }}
