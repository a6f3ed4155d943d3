{{- if and .Values.auth.enabled (not .Values.auth.existingSecret) }}
{{- $name := include "tritok.keysSecret" . }}
{{- $new := printf "default: sk-%s\n" (randAlphaNum 40) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "tritok.labels" . | nindent 4 }}
data:
  keys.yaml: {{ include "tritok.kept" (dict "namespace" .Release.Namespace "name" $name "key" "keys.yaml" "new" $new) }}
{{- end }}
