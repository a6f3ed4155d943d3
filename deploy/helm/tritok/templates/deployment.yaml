{{- include "tritok.check" . -}}
{{- $v := .Values -}}
{{- $onGpu := has $v.backend (list "llmapi" "tensorrtllm") -}}
{{- $gpus := kindIs "invalid" $v.gpus | ternary (ternary 1 0 $onGpu) $v.gpus | int -}}
{{- $surge := kindIs "invalid" $v.rollout.surge | ternary (or (le (int $v.replicas) 1) (eq $gpus 0)) $v.rollout.surge -}}
{{- $requests := ternary (dict "cpu" "4" "memory" "16Gi") (dict "cpu" "2" "memory" "4Gi") $onGpu -}}
{{- /* Kubernetes requests as much as a limit, where a default above it would be refused. */ -}}
{{- range keys ($v.resources.limits | default dict) }}{{ $_ := unset $requests . }}{{ end -}}
{{- $resources := mergeOverwrite (dict "requests" $requests) (deepCopy $v.resources) -}}
{{- if $gpus }}{{ $resources = mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" $gpus)) }}{{ end -}}
{{- $pause := 10 -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tritok.name" . }}
  labels: {{- include "tritok.serverLabels" . | nindent 4 }}
spec:
  {{- if not $v.keda.enabled }}
  replicas: {{ int $v.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "tritok.serverLabels" . | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ ternary 1 0 $surge }}
      maxUnavailable: {{ ternary 0 1 $surge }}
  minReadySeconds: {{ int $v.rollout.minReadySeconds }}
  # A new pod may first wait for an old one's GPU, and for its image.
  progressDeadlineSeconds: {{ add $v.drainSeconds $v.startupSeconds $v.rollout.minReadySeconds 1200 }}
  template:
    metadata:
      labels: {{- merge (include "tritok.serverLabels" . | fromYaml) $v.podLabels | toYaml | nindent 8 }}
      {{- $annotations := dict }}
      {{- if not (include "tritok.hasPodMonitor" .) }}
      {{- $annotations = dict "prometheus.io/scrape" "true" "prometheus.io/port" "9000" "prometheus.io/scheme" (include "tritok.scheme" .) }}
      {{- end }}
      annotations: {{- mergeOverwrite $annotations $v.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # A Service named tritok-http would otherwise set TRITOK_HTTP_PORT.
      enableServiceLinks: false
      # The preStop pause, the drain, and time to unload.
      terminationGracePeriodSeconds: {{ add $pause $v.drainSeconds 20 }}
      securityContext: {{- toYaml $v.podSecurityContext | nindent 8 }}
      {{- range $key, $value := pick $v "serviceAccountName" "runtimeClassName" "nodeSelector" "affinity" }}
      {{- if $value }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      {{- with $v.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- $tolerations := $v.tolerations }}
      {{- if $gpus }}
      {{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
      {{- end }}
      tolerations: {{- toYaml $tolerations | nindent 8 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tritok.serverLabels" . | nindent 14 }}
      containers:
        - name: server
          image: {{ printf "%s:%s" $v.image.repository ($v.image.tag | default (ternary "gpu" "cpu" $onGpu)) | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          args:
            - serve
            - --drain-seconds={{ int $v.drainSeconds }}
            {{- if $v.auth.enabled }}
            # A flag, because an image that did not know a variable would serve without keys.
            - --api-keys=/etc/tritok/keys/keys.yaml
            {{- end }}
            {{- range $flag, $entries := dict "--engine-param" $v.engineParams "--lora" $v.lora }}
            {{- range $key, $value := $entries }}
            - {{ printf "%s=%s=%s" $flag $key (kindIs "string" $value | ternary $value (toJson $value)) | include "tritok.literal" }}
            {{- end }}
            {{- end }}
            {{- range $v.extraArgs }}
            - {{ include "tritok.literal" . }}
            {{- end }}
          env: {{- include "tritok.variables" . | trim | nindent 12 }}
          {{- with $v.envFrom }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
          # `kubectl describe pod` then shows the guard's findings.
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: openai, containerPort: 9000}
            - {name: triton-metrics, containerPort: 8002}
            {{- if $v.triton.enabled }}
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          {{- $health := dict "path" "/health" "port" "openai" "scheme" (include "tritok.scheme" . | upper) }}
          readinessProbe:
            httpGet: {{ toJson $health }}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 2
          {{- if eq $v.backend "remote" }}
          # Restarting this pod would not bring a remote engine back, so only readiness depends on that.
          livenessProbe:
            httpGet: {{ merge (dict "path" "/metrics") $health | toJson }}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 5
          startupProbe:
            tcpSocket: {port: openai}
          {{- else }}
          # Its token waits in the engine's queue. So it is patient: a pod is dead after ten minutes without one.
          livenessProbe:
            exec:
              command: [tritok-entrypoint, health, --generate, --timeout=120]
            periodSeconds: 120
            timeoutSeconds: 130
            failureThreshold: 5
          startupProbe:
            httpGet: {{ toJson $health }}
          {{- end }}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: {{ div $v.startupSeconds 5 }}
          # Keeps serving until the Service has stopped sending requests.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "{{ $pause }}"]
          securityContext: {{- toYaml $v.securityContext | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- if $v.modelsClaim }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if $v.auth.enabled }}
            - {name: keys, mountPath: /etc/tritok/keys, readOnly: true}
            {{- end }}
            {{- if $v.tls.existingSecret }}
            - {name: tls, mountPath: /etc/tritok/tls, readOnly: true}
            {{- end }}
            {{- with $v.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: cache
          {{- if $v.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote $v.cacheClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ $v.sharedMemory }}}
        {{- if $v.modelsClaim }}
        - name: models
          persistentVolumeClaim: {claimName: {{ quote $v.modelsClaim }}, readOnly: true}
        {{- end }}
        {{- if $v.auth.enabled }}
        # Not optional: without its keys, a pod does not start.
        - name: keys
          secret:
            secretName: {{ include "tritok.keysSecret" . | quote }}
            items: [{key: keys.yaml, path: keys.yaml}]
        {{- end }}
        {{- with $v.tls.existingSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $v.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
