existingSecret: relay-bridge
broker:
  url: kafkas://kafka-1,kafka-2
  username: bridge
agents:
  - name: support
  - name: sales
    webhook: false
    api: cursor
config:
  outbound:
    window: 1000000
  events:
    exclude: ["chat.typing_indicator.*"]
  kafka:
    sasl_mechanism: SCRAM-SHA-512
    properties:
      client.rack: eu-west-1a
webhook:
  enabled: true
  ingress:
    enabled: true
    host: bridge.example.com
    className: public
    tlsSecretName: bridge-tls
  httpRoute:
    enabled: true
    parentRefs: [{name: public}]
    hostnames: [bridge.example.com]
networkPolicy:
  enabled: true
  adminFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53}, {port: 443}, {port: 9093}]
serviceMonitor:
  enabled: true
prometheusRule:
  enabled: true
  runbookUrl: https://wiki.example.com/runbook
imagePullSecrets: [{name: registry}]
podAnnotations: {example.com/owner: bots}
podLabels: {team: bots}
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{key: spot, operator: Exists}]
extraEnv: [{name: RUST_LOG, value: debug}]
extraVolumes: [{name: ca, secret: {secretName: kafka-ca}}]
extraVolumeMounts: [{name: ca, mountPath: /etc/relay-bridge/ca}]
