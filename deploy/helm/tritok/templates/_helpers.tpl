{{/* Short enough for a Service's name with any suffix of the chart's. */}}
{{- define "tritok.name" -}}
{{- $name := ternary .Release.Name (printf "%s-tritok" .Release.Name) (contains "tritok" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 56 | trimSuffix "-" -}}
{{- end }}

{{- define "tritok.labels" -}}
app.kubernetes.io/name: tritok
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tritok.serverLabels" -}}
{{ include "tritok.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "tritok.storeLabels" -}}
{{ include "tritok.labels" . }}
app.kubernetes.io/component: store
{{- end }}

{{- define "tritok.scheme" -}}
{{ if .Values.tls.existingSecret }}https{{ else }}http{{ end }}
{{- end }}

{{- define "tritok.keysSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-keys" (include "tritok.name" .)) }}
{{- end }}

{{/* KEDA and the alerts read its series. */}}
{{- define "tritok.hasPodMonitor" -}}
{{ if or .Values.podMonitor.enabled .Values.keda.enabled .Values.alerts.enabled }}true{{ end }}
{{- end }}

{{/* Selects this release's series. The Prometheus operator names a job after its PodMonitor. */}}
{{- define "tritok.job" -}}
job="{{ .Release.Namespace }}/{{ include "tritok.name" . }}"
{{- end }}

{{/* Quotes a variable or an argument, in which Kubernetes would expand $(NAME). */}}
{{- define "tritok.literal" -}}
{{ . | replace "$" "$$" | toJson }}
{{- end }}

{{/* A Secret's entry in base64: the one in the cluster, so that an upgrade keeps it, or else `new`. */}}
{{- define "tritok.kept" -}}
{{ lookup "v1" "Secret" .namespace .name | dig "data" .key (b64enc .new) }}
{{- end }}

{{/* Refuses values that contradict each other, or that would be ignored. */}}
{{- define "tritok.check" -}}
{{- $v := .Values -}}
{{- range $key, $backend := dict "llmArgs" "llmapi" "engine" "tensorrtllm" "engineParams" "tensorrtllm" "engineUrl" "remote" -}}
  {{- if and (get $v $key) (ne $v.backend $backend) -}}
    {{- fail (printf "%s is for backend=%s, and the backend is %s." $key $backend $v.backend) -}}
  {{- end -}}
{{- end -}}
{{- if and (eq $v.backend "tensorrtllm") (not $v.engine) -}}
  {{- fail "backend=tensorrtllm needs `engine`, the folder of a built engine." -}}
{{- end -}}
{{- if and (eq $v.backend "tensorrtllm") (hasSuffix "gpu-1.3" $v.image.tag) -}}
  {{- fail "TensorRT-LLM 1.3 runs no engines. Use the image of the target gpu, or backend=llmapi." -}}
{{- end -}}
{{- if and (eq $v.backend "remote") (not $v.engineUrl) -}}
  {{- fail "backend=remote needs `engineUrl`, the address of trtllm-serve." -}}
{{- end -}}
{{- range $key := list "auth" "store" -}}
  {{- if and (get $v $key).existingSecret (not (get $v $key).enabled) -}}
    {{- fail (printf "%s.existingSecret needs %s.enabled=true." $key $key) -}}
  {{- end -}}
{{- end -}}
{{- if and $v.keda.enabled (or (lt (int $v.replicas) 1) (gt (int $v.replicas) (int $v.keda.maxReplicas))) -}}
  {{- fail "With KEDA, replicas must be from 1 to keda.maxReplicas. Without a pod there is no load to measure." -}}
{{- end -}}
{{- if hasKey ($v.resources.limits | default dict) "nvidia.com/gpu" -}}
  {{- fail "Give the number of GPUs as `gpus`, and not in resources.limits." -}}
{{- end -}}
{{- $owned := dict "--drain-seconds" "drainSeconds" "--triton-host" "triton.enabled" "--openai-port" "service.port"
  "--tls-cert" "tls.existingSecret" "--tls-key" "tls.existingSecret" "--api-keys" "auth.existingSecret"
  "--api-key" "auth.existingSecret" "--backend" "backend" "--llm-args" "llmArgs" "--host" "service"
  "--http-port" "triton" "--grpc-port" "triton" -}}
{{- range $v.extraArgs -}}
  {{- $flag := splitList "=" . | first -}}
  {{- with get $owned $flag -}}
    {{- fail (printf "The chart's other parts depend on %s. Leave it out of extraArgs, and see the value %s." $flag .) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* The entry point's variables. */}}
{{- define "tritok.variables" -}}
{{- $v := .Values -}}
{{- $variables := dict "MODEL" $v.model "REVISION" $v.revision "SERVED_MODEL_NAME" $v.servedModelName "BACKEND" $v.backend
  "ENGINE" $v.engine "ENGINE_URL" $v.engineUrl "TRITON_HOST" (ternary "0.0.0.0" "127.0.0.1" $v.triton.enabled) -}}
{{- if $v.maxTokens -}}
  {{- $_ := set $variables "MAX_TOKENS" (int $v.maxTokens | toString) -}}
{{- end -}}
{{- if eq $v.backend "llmapi" -}}
  {{- $arguments := dict "enable_chunked_prefill" true -}}
  {{- range $key, $value := $v.llmArgs }}{{ $_ := set $arguments $key $value }}{{ end -}}
  {{- $_ := set $variables "LLM_ARGS" (toJson $arguments) -}}
{{- end -}}
{{- if $v.tls.existingSecret -}}
  {{- $_ := set $variables "TLS_CERT" "/etc/tritok/tls/tls.crt" -}}
  {{- $_ := set $variables "TLS_KEY" "/etc/tritok/tls/tls.key" -}}
{{- end -}}
{{- range $name, $value := $variables }}
{{- if $value }}
- name: TRITOK_{{ $name }}
  value: {{ include "tritok.literal" $value }}
{{- end }}
{{- end }}
{{- if $v.store.enabled }}
- name: TRITOK_STORE
  valueFrom:
    secretKeyRef:
      name: {{ $v.store.existingSecret | default (printf "%s-store" (include "tritok.name" .)) | quote }}
      key: url
{{- end }}
{{- with $v.env }}
{{ toYaml . }}
{{- end }}
{{- end }}
