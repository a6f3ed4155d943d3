{{- with .Values.inferencePool }}
{{- if .enabled }}
{{- $name := include "tritok.name" $ }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ $name }}
  labels: {{- include "tritok.labels" $ | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tritok.serverLabels" $ | nindent 6 }}
  targetPorts:
    - number: 9000
  endpointPickerRef:
    name: {{ .picker.name | default (printf "%s-epp" $name) | quote }}
    port:
      number: {{ .picker.port }}
    failureMode: {{ .picker.failureMode }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  labels: {{- include "tritok.labels" $ | nindent 4 }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    # /metrics needs no key, so it stays inside the cluster.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ $name }}}
      # A proxy's usual limit would cut long streams.
      timeouts: {request: 0s}
{{- end }}
{{- end }}
