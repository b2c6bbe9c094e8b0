apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "relay-bridge.metadata" . | nindent 2 }}
data:
  bridge.toml: |
    {{- include "relay-bridge.config" . | trim | nindent 4 }}
