{{/* Truncated to leave room for the suffix of the admin Service's name. */}}
{{- define "relay-bridge.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 57 | trimSuffix "-" -}}
{{- end -}}

{{- define "relay-bridge.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "relay-bridge.labels" -}}
{{ include "relay-bridge.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Ends in `labels`, so that a template can add its own. */}}
{{- define "relay-bridge.metadata" -}}
name: {{ include "relay-bridge.fullname" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "relay-bridge.labels" . | nindent 2 }}
{{- end -}}

{{- define "relay-bridge.image" -}}
{{- with .Values.image -}}
{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}
{{- end -}}
{{- end -}}
