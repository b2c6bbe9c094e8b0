existingSecret: relay-bridge
broker:
  url: nats://nats:4222
