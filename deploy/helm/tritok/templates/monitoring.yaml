{{- $name := include "tritok.name" . }}
{{- $labels := include "tritok.labels" . | fromYaml }}
{{- if include "tritok.hasPodMonitor" . }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{- merge (dict) $labels .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tritok.serverLabels" . | nindent 6 }}
  # Triton's port has some of the same names, which would then count twice.
  podMetricsEndpoints:
    - port: openai
      interval: {{ .Values.podMonitor.interval }}
      {{- if .Values.tls.existingSecret }}
      scheme: https
      # A certificate does not name the pods' addresses.
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- merge (dict) $labels .Values.alerts.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job="tritok"` (include "tritok.job" .) | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge (dict) $labels .Values.dashboard.labels | toYaml | nindent 4 }}
data:
  tritok.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
