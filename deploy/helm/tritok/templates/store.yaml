{{- if and .Values.store.enabled (not .Values.store.existingSecret) }}
{{- $name := printf "%s-store" (include "tritok.name" .) }}
{{- $password := include "tritok.kept" (dict "namespace" .Release.Namespace "name" $name "key" "password" "new" (randAlphaNum 40)) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "tritok.storeLabels" . | nindent 4 }}
data:
  password: {{ $password }}
  url: {{ printf "redis://:%s@%s:6379" (b64dec $password) $name | b64enc }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tritok.storeLabels" . | nindent 4 }}
spec:
  selector: {{- include "tritok.storeLabels" . | nindent 4 }}
  ports:
    - {name: valkey, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "tritok.storeLabels" . | nindent 4 }}
spec:
  replicas: 1
  # Two at once would each hold some of the responses.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tritok.storeLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tritok.storeLabels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: valkey
          image: {{ quote .Values.store.image }}
          command: [valkey-server, --requirepass, $(PASSWORD), --save, "", --maxmemory-policy, allkeys-lru]
          args: [--maxmemory, {{ int .Values.store.maxMemoryMiB }}mb]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ $name }}, key: password}
          resources:
            requests: {cpu: 100m, memory: {{ add .Values.store.maxMemoryMiB 256 }}Mi}
          readinessProbe:
            tcpSocket: {port: 6379}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
{{- end }}
