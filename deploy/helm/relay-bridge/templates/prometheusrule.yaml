{{- if .Values.prometheusRule.enabled -}}
{{- /* Each release alerts on its own pods only. The Operator names a job after its Service. */ -}}
{{- $job := printf `namespace="%s",job="%s-admin"` .Release.Namespace (include "relay-bridge.fullname" .) -}}
{{- $rules := .Files.Get "alerts.yaml" | replace `job="relay-bridge"` $job | replace "docs/runbook.md" .Values.prometheusRule.runbookUrl -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "relay-bridge.metadata" . | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- $rules | fromYaml | toYaml | nindent 2 }}
{{- end }}
