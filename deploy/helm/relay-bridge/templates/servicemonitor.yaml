{{- if .Values.serviceMonitor.enabled -}}
# The admin port has its own Service, so that exposing the webhook Service cannot expose it.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "relay-bridge.fullname" . }}-admin
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "relay-bridge.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "relay-bridge.selector" . | nindent 4 }}
  ports:
    - name: admin
      port: 9464
      targetPort: admin
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "relay-bridge.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "relay-bridge.selector" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: admin
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}
