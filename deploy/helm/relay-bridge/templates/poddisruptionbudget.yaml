{{- if .Values.podDisruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "relay-bridge.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # No pod is ready during a broker outage, and that must not block draining a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "relay-bridge.selector" . | nindent 6 }}
{{- end }}
