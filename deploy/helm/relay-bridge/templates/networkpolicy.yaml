{{- $policy := .Values.networkPolicy -}}
{{- if $policy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "relay-bridge.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "relay-bridge.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  {{- if or .Values.webhook.enabled $policy.adminFrom }}
  ingress:
    {{- if .Values.webhook.enabled }}
    - ports: [{port: 8080}]
      {{- with $policy.webhookFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
    {{- with $policy.adminFrom }}
    - ports: [{port: 9464}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
  {{- end }}
  {{- with $policy.egress }}
  egress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
