{{/* Mistakes that deserve a better message than the schema gives. No message quotes a value. */}}
{{- define "relay-bridge.checks" -}}
{{- $url := .Values.broker.url | trim | lower -}}
{{- if not $url -}}
  {{- fail "broker.url is required, such as --set broker.url=nats://nats:4222" -}}
{{- else if hasPrefix "sqlite:" $url -}}
  {{- fail "broker.url cannot be sqlite: here, because its file and the events in it would be lost with the pod. Use Kafka, NATS or RabbitMQ." -}}
{{- else if not (regexMatch "^(kafkas?|kafka\\+ssl|nats|tls|nats\\+tls|amqps?)://." $url) -}}
  {{- fail "broker.url must start with kafka://, nats://, amqp:// or one of their TLS forms (kafkas, tls, amqps)" -}}
{{- else if contains "@" $url -}}
  {{- fail "broker.url goes into a ConfigMap, so it cannot hold credentials. Set broker.username, and put the password in the Secret as broker-password." -}}
{{- end -}}

{{- if not .Values.existingSecret -}}
  {{- fail "existingSecret is required: the name of a Secret with the Agent Token under the key `token`" -}}
{{- end -}}

{{- range $section, $keys := dict "relay" (list "token") "webhook" (list "secret") "broker" (list "password") "kafka" (list "oauth_token") "nats" (list "token" "nkey") -}}
  {{- range $keys -}}
    {{- if dig $section . "" $.Values.config -}}
      {{- fail (printf "config.%s.%s would put a secret into a ConfigMap. Add it to the Secret, and name its file in config.%s.%s_file." $section . $section .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range list "url" "url_file" "prefix" "username" -}}
  {{- if dig "broker" . "" $.Values.config -}}
    {{- fail (printf "Set broker.%s, not config.broker.%s" (trimSuffix "_file" .) .) -}}
  {{- end -}}
{{- end -}}
{{- if .Values.config.agents -}}
  {{- fail "Set agents, not config.agents" -}}
{{- end -}}

{{- with .Values.webhook -}}
  {{- if and (or .ingress.enabled .httpRoute.enabled) (not .enabled) -}}
    {{- fail "webhook.ingress and webhook.httpRoute need webhook.enabled" -}}
  {{- else if and .ingress.enabled (not .ingress.host) -}}
    {{- fail "webhook.ingress needs webhook.ingress.host" -}}
  {{- else if and .httpRoute.enabled (not .httpRoute.parentRefs) -}}
    {{- fail "webhook.httpRoute needs webhook.httpRoute.parentRefs" -}}
  {{- end -}}
{{- end -}}

{{- if and .Values.prometheusRule.enabled (not .Values.serviceMonitor.enabled) -}}
  {{- fail "prometheusRule needs serviceMonitor.enabled, whose job its rules select" -}}
{{- else if and .Values.serviceMonitor.enabled .Values.networkPolicy.enabled (not .Values.networkPolicy.adminFrom) -}}
  {{- fail "The NetworkPolicy would keep Prometheus out: name it in networkPolicy.adminFrom" -}}
{{- end -}}
{{- end -}}
