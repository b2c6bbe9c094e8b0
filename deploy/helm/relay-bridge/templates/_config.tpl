{{/* The bridge's configuration file: `config`, overridden by the chart's other values. */}}
{{- define "relay-bridge.config" -}}
{{- $secrets := "/etc/relay-bridge/secrets" -}}
{{- $own := dict "broker" (dict "url" .Values.broker.url "prefix" .Values.broker.prefix) -}}
{{- with .Values.broker.username -}}
  {{- $_ := set $own.broker "username" . -}}
  {{- $_ = set $own.broker "password_file" (printf "%s/broker-password" $secrets) -}}
{{- end -}}

{{- $agents := list -}}
{{- range .Values.agents -}}
  {{- $agent := set (omit . "webhook") "token_file" (printf "%s/%s-token" $secrets .name) -}}
  {{- if and $.Values.webhook.enabled (dig "webhook" true .) -}}
    {{- $_ := set $agent "webhook_secret_file" (printf "%s/%s-webhook-secret" $secrets .name) -}}
  {{- end -}}
  {{- $agents = append $agents $agent -}}
{{- end -}}
{{- if $agents -}}
  {{- $_ := set $own "agents" $agents -}}
{{- else -}}
  {{- $_ := set $own "relay" (dict "token_file" (printf "%s/token" $secrets)) -}}
  {{- if .Values.webhook.enabled -}}
    {{- $_ := set $own "webhook" (dict "secret_file" (printf "%s/webhook-secret" $secrets)) -}}
  {{- end -}}
{{- end -}}

{{- $config := mergeOverwrite (deepCopy .Values.config) $own -}}
{{- include "relay-bridge.restoreIntegers" $config -}}
{{- toToml $config -}}
{{- end -}}

{{/* Helm reads every number in a values file as a float, and TOML tells the two apart. */}}
{{- define "relay-bridge.restoreIntegers" -}}
{{- range $key, $value := . -}}
  {{- if kindIs "map" $value -}}
    {{- include "relay-bridge.restoreIntegers" $value -}}
  {{- else if and (kindIs "float64" $value) (eq (floor $value) $value) -}}
    {{- $_ := set $ $key (int64 $value) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
