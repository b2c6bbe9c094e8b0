# Required: a Secret in the release's namespace, with the Agent Token under the key `token`.
# Each of its keys becomes a file in /etc/relay-bridge/secrets.
existingSecret: ""

broker:
  # Required: kafka://, nats://, amqp:// or one of their TLS forms, without credentials.
  url: ""
  # With a username, the password is the Secret's key `broker-password`.
  username: ""
  # One leader runs per prefix, so two releases on one broker need two prefixes.
  prefix: relay

# List agents here to serve several. Each reads the Secret's key `<name>-token` and, with webhooks,
# `<name>-webhook-secret`.
agents: []
#  - name: support
#  - name: sales
#    webhook: false

webhook:
  # Takes events by webhook, behind a Service. The signing secret is the Secret's key
  # `webhook-secret`.
  enabled: false
  service:
    type: ClusterIP
    annotations: {}
  ingress:
    enabled: false
    host: ""
    className: ""
    # Leave it empty if TLS ends in front of the ingress controller.
    tlsSecretName: ""
    annotations: {}
  httpRoute:
    enabled: false
    parentRefs: []
    hostnames: []

# Any other key of the bridge's configuration. It goes into a ConfigMap, so name secrets by file.
config: {}
#  events:
#    exclude: ["chat.typing_indicator.*"]
#  nats:
#    credentials_file: /etc/relay-bridge/secrets/nats.creds

image:
  # A published chart names the image published with it. From a checkout, build one and name it here.
  repository: relay-bridge
  # The chart's appVersion, if empty.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One replica is elected leader. The others are standbys, which also take webhooks.
replicas: 2

# The request covers one agent at full load, with HTTP/2 to Relay.
# The limit covers every bounded buffer being full at once.
# There is no CPU limit, because a throttled leader can miss a renewal of its lease.
resources:
  requests:
    cpu: 50m
    memory: 48Mi
  limits:
    memory: 512Mi

# How long a pod that is being deleted keeps serving, while load balancers remove it.
preStopSeconds: 5

# Use "[::]" on a cluster whose pods have IPv6 addresses.
listenAddress: 0.0.0.0

podDisruptionBudget:
  enabled: true

networkPolicy:
  enabled: false
  # Peers that may reach the admin port, such as Prometheus. Empty means nobody.
  adminFrom: []
  # Peers that may reach the webhook port. Empty means anybody.
  webhookFrom: []
  # Egress rules. Empty leaves egress open; a list has to allow DNS, the broker and Relay.
  egress: []

# serviceMonitor and prometheusRule need the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  # The address of the runbook, which each alert links to.
  runbookUrl: docs/runbook.md

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault

fullnameOverride: ""
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Replaces the default, which prefers different nodes.
topologySpreadConstraints: []
# For RUST_LOG, OTEL_* or HTTPS_PROXY.
extraEnv: []
# For files from other Secrets, such as a broker's certificates.
extraVolumes: []
extraVolumeMounts: []
