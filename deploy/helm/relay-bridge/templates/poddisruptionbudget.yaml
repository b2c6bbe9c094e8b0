{{- if .Values.podDisruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "relay-bridge.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # In a broker outage no pod is ready, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "relay-bridge.selector" . | nindent 6 }}
{{- end }}
