apiVersion: v1
kind: Service
metadata:
  name: {{ include "tritok.name" . }}
  labels: {{- include "tritok.serverLabels" . | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tritok.serverLabels" . | nindent 4 }}
  ports:
    - {name: openai, port: {{ .Values.service.port }}, targetPort: openai, appProtocol: {{ include "tritok.scheme" . }}}
{{- if .Values.triton.enabled }}
---
# These ports check no key, so they never share the gateway's load balancer.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tritok.name" . }}-triton
  labels: {{- include "tritok.serverLabels" . | nindent 4 }}
spec:
  selector: {{- include "tritok.serverLabels" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
{{- end }}
