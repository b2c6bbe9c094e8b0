{{- if .Values.webhook.enabled -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "relay-bridge.metadata" . | nindent 2 }}
  {{- with .Values.webhook.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.webhook.service.type }}
  selector:
    {{- include "relay-bridge.selector" . | nindent 4 }}
  ports:
    - name: webhook
      port: 80
      targetPort: webhook
      appProtocol: http
{{- end }}
