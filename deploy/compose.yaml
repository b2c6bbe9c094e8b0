# A broker, the Relay simulator, the bridge and an echo bot. No token is needed. In this folder:
#
#   docker compose --profile nats up --build --wait        (or kafka, or rabbitmq)
#   docker compose exec sim relay-bridge sim say person Hello
#   docker compose exec sim relay-bridge sim transcript person --wait 1
#   docker compose --profile nats down --volumes
#
# The bridge's status page is at http://127.0.0.1:9464. Run one profile at a time.
name: relay-bridge

x-binary: &binary
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-bridge: &bridge
  <<: *binary
  ports: ["127.0.0.1:9464:9464"]
  restart: unless-stopped
  stop_grace_period: 15s
  healthcheck:
    test: [CMD, relay-bridge, status]
    interval: 3s
    timeout: 10s
    start_period: 2m

x-simulated-relay: &simulated-relay
  RELAY_API_URL: http://sim:8787
  RELAY_AGENT_TOKEN: rly_live_sim_1
  RELAY_BRIDGE_RELAY__ALLOW_HTTP: "true"

# A bot waits for the bridge, which creates the topics, streams or queues.
x-bot: &bot
  build:
    context: ../examples/python
    dockerfile_inline: |
      FROM docker.io/library/python:3.11-slim
      WORKDIR /bot
      COPY requirements.txt .
      RUN pip install --no-cache-dir -r requirements.txt
      COPY *.py ./
      USER nobody
      ENTRYPOINT ["python", "-u"]
  init: true
  restart: unless-stopped

services:
  sim:
    <<: *binary
    command: [sim, --listen, "0.0.0.0:8787"]

  kafka:
    profiles: [kafka]
    image: docker.io/apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
  kafka-bridge:
    <<: *bridge
    profiles: [kafka]
    depends_on: [sim, kafka]
    environment:
      <<: *simulated-relay
      RELAY_BRIDGE_BROKER__URL: &kafka kafka://kafka:9092
  kafka-bot:
    <<: *bot
    profiles: [kafka]
    command: [kafka_bot.py]
    depends_on:
      kafka-bridge: {condition: service_healthy}
    environment:
      BROKER_URL: *kafka

  nats:
    profiles: [nats]
    image: docker.io/library/nats:2.15.3
    command: [--jetstream]
  nats-bridge:
    <<: *bridge
    profiles: [nats]
    depends_on: [sim, nats]
    environment:
      <<: *simulated-relay
      RELAY_BRIDGE_BROKER__URL: &nats nats://nats:4222
  nats-bot:
    <<: *bot
    profiles: [nats]
    command: [nats_bot.py]
    depends_on:
      nats-bridge: {condition: service_healthy}
    environment:
      BROKER_URL: *nats

  rabbitmq:
    profiles: [rabbitmq]
    image: docker.io/library/rabbitmq:4.2.5
    environment:
      RABBITMQ_DEFAULT_USER: demo
      RABBITMQ_DEFAULT_PASS: demo
  rabbitmq-bridge:
    <<: *bridge
    profiles: [rabbitmq]
    depends_on: [sim, rabbitmq]
    environment:
      <<: *simulated-relay
      RELAY_BRIDGE_BROKER__URL: &rabbitmq amqp://demo:demo@rabbitmq:5672
  rabbitmq-bot:
    <<: *bot
    profiles: [rabbitmq]
    command: [rabbitmq_bot.py]
    depends_on:
      rabbitmq-bridge: {condition: service_healthy}
    environment:
      BROKER_URL: *rabbitmq
