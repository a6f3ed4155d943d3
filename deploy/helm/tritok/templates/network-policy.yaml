{{- if .Values.networkPolicy.enabled }}
{{- $ingress := list }}
{{- /* A rule without peers would admit everyone. */}}
{{- with .Values.networkPolicy.gateway }}
{{- $ingress = append $ingress (dict "from" . "ports" (list (dict "port" 9000))) }}
{{- end }}
{{- with .Values.networkPolicy.triton }}
{{- $ingress = append $ingress (dict "from" . "ports" (list (dict "port" 8000 "endPort" 8002))) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tritok.name" . }}
  labels: {{- include "tritok.serverLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tritok.serverLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress: {{- toYaml $ingress | nindent 4 }}
{{- if and .Values.store.enabled (not .Values.store.existingSecret) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tritok.name" . }}-store
  labels: {{- include "tritok.storeLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tritok.storeLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "tritok.serverLabels" . | nindent 14 }}
      ports:
        - port: 6379
{{- end }}
{{- end }}
