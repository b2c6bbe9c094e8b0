apiVersion: v2
name: relay-bridge
description: Bridges Relay's agent API to Kafka, NATS JetStream or RabbitMQ, in both directions
type: application
version: 0.1.0
appVersion: 0.1.0
# The pre-stop hook is the kubelet's own sleep, because the image has no shell.
kubeVersion: ">=1.30.0-0"
keywords: [relay, kafka, nats, rabbitmq]
