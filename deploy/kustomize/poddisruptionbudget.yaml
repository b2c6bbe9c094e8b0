# Generated from the Helm chart by deploy/kustomize/generate.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: relay-bridge
  labels:
    app.kubernetes.io/name: relay-bridge
    app.kubernetes.io/instance: "relay-bridge"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  # No pod is ready during a broker outage, and that must not block draining a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: relay-bridge
      app.kubernetes.io/instance: "relay-bridge"
