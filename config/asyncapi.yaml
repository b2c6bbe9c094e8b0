asyncapi: 3.0.0
info:
  title: relay-bridge
  version: 0.1.0
  license:
    name: MIT
  description: |
    What relay-bridge writes to a broker and reads from it. The operations are the bridge's: a bot
    receives what it sends. Addresses are those of the default `broker.prefix`, `relay`.

    Header names are spelt as on Kafka. For `ce_`, read `ce-` on NATS and `cloudEvents_` on
    RabbitMQ. NATS header values are percent-encoded. A message's id is Kafka's record key,
    `Nats-Msg-Id`, or AMQP's `message_id`.
defaultContentType: application/json

servers:
  kafka:
    host: localhost:9092
    protocol: kafka
    description: Each address is a topic.
  nats:
    host: localhost:4222
    protocol: nats
    description: Each address is a subject with a JetStream stream of its own.
  rabbitmq:
    host: localhost:5672
    protocol: amqp
    protocolVersion: 0.9.1
    description: Each address is a topic exchange, and a quorum queue of the same name bound to `#`.

channels:
  events:
    address: relay.events
    description: >-
      Every event, with its `event_id` as the message's id. On NATS the subject is
      `relay.events.<event_type>`; on RabbitMQ the routing key is the event type.
    messages:
      event: { $ref: "#/components/messages/event" }
      gap: { $ref: "#/components/messages/gap" }
      backfilled: { $ref: "#/components/messages/backfilled" }
  commands:
    address: relay.outbound
    description: >-
      What a bot wants done. Commands of one conversation are performed in order, except that
      unmarked ones overtake those with a `batch`. `cancel` and `list` act on earlier commands.
    messages:
      command: { $ref: "#/components/messages/command" }
  results:
    address: relay.results
    description: >-
      The outcome of every command. A copy goes to the command's AMQP `reply_to` queue, or to the
      `_INBOX.` subject in its NATS `Reply-To` header.
    messages:
      result: { $ref: "#/components/messages/result" }
  deadLetters:
    address: relay.dead-letters
    description: Commands that failed and events that could not be stored. They never expire.
    messages:
      deadLetter: { $ref: "#/components/messages/deadLetter" }
  inbox:
    address: relay.inbox
    description: The bridge's own. Events on their way to the leader from a standby, a backfill or a redrive.
  backlog:
    address: relay.backlog
    description: The bridge's own. Commands that the leader has taken from `relay.outbound`, and that still wait.
  state:
    address: relay.state
    description: >-
      The bridge's own. The lease and the positions, in a compacted topic, a key-value bucket or a
      queue.

operations:
  publishEvent:
    action: send
    channel: { $ref: "#/channels/events" }
  performCommand:
    action: receive
    channel: { $ref: "#/channels/commands" }
    reply:
      channel: { $ref: "#/channels/results" }
  publishDeadLetter:
    action: send
    channel: { $ref: "#/channels/deadLetters" }

components:
  messages:
    event:
      summary: Relay's envelope, byte for byte. Unknown types and fields pass through.
      headers: { $ref: "#/components/schemas/eventHeaders" }
      payload: { $ref: "#/components/schemas/envelope" }

    gap:
      summary: Relay has dropped events. The missed messages follow as `bridge.message.backfilled`.
      headers: { $ref: "#/components/schemas/eventHeaders" }
      payload:
        allOf:
          - $ref: "#/components/schemas/envelope"
          - properties:
              event_type: { const: bridge.gap }
              data:
                type: object
                required: [reason, from, until, unreadable_chats]
                properties:
                  reason:
                    enum: [full_sync, cursor_expired, sequence_hole, other_consumer, webhook_silence]
                  from:
                    type: [string, "null"]
                    format: date-time
                    description: Null when the gap reaches back to the start of history.
                  until: { type: string, format: date-time }
                  unreadable_chats:
                    type: array
                    items: { type: string }
                    description: Conversations whose history Relay would not show.

    backfilled:
      summary: An old message, read from Relay's history. A bot should not answer it as a new one.
      headers: { $ref: "#/components/schemas/eventHeaders" }
      payload:
        allOf:
          - $ref: "#/components/schemas/envelope"
          - properties:
              event_type: { const: bridge.message.backfilled }
              data:
                type: object
                required: [conversation_id, message]
                properties:
                  conversation_id: { type: string }
                  message: { type: object, description: The message as Relay's history gives it. }

    command:
      correlationId:
        location: $message.payload#/correlation_id
      headers:
        type: object
        description: All are optional.
        properties:
          bridge-ticket: { $ref: "#/components/schemas/ticket" }
          bridge-key:
            type: string
            description: The idempotency key of a command whose body has none. A redrive sets it.
          Reply-To: { type: string, description: "On NATS, an `_INBOX.` subject for a copy of the result." }
          traceparent: { $ref: "#/components/schemas/traceparent" }
      payload: { $ref: ./command.schema.json }
      examples:
        - payload: { conversation_id: 01a0aaaa-0000-7000-8000-0000000000c1, text: Hello }
        - payload: { to: ada, text: Half price today, batch: sale-42 }
        - payload: { action: cancel, batch: sale-42 }
        - payload: { action: list, limit: 5 }

    result:
      correlationId:
        location: $message.payload#/correlation_id
      headers:
        type: object
        properties:
          bridge-ticket: { $ref: "#/components/schemas/ticket" }
          bridge-command:
            type: string
            description: The bridge's own note of the command's place in the log. Not on RabbitMQ.
          traceparent: { $ref: "#/components/schemas/traceparent" }
      payload: { $ref: ./result.schema.json }

    deadLetter:
      summary: The original bytes, or one piece of them. They need not be JSON.
      headers:
        type: object
        required: [bridge-format, bridge-letter, bridge-piece, bridge-kind, bridge-code, bridge-reason, bridge-time]
        properties:
          bridge-format: { const: "1" }
          bridge-letter:
            type: string
            description: The letter's id. The same on all its pieces, and when a crash repeats it.
          bridge-piece: { type: string, pattern: "^[0-9]+/[0-9]+$", examples: [1/1, 2/3] }
          bridge-kind: { enum: [command, event] }
          bridge-code: { type: string }
          bridge-reason: { type: string }
          bridge-time: { type: string, format: date-time }
          bridge-agent: { type: string }
          bridge-key: { type: string, description: The idempotency key that the command used. }

  schemas:
    envelope:
      type: object
      required: [event_id, event_type]
      properties:
        event_id: { type: string }
        event_type: { type: string, examples: [message.received] }
        agent_id: { type: string }
        created_at: { type: string, format: date-time }
        data: { description: Its shape depends on the type and on the version of Relay's API. }

    eventHeaders:
      type: object
      description: CloudEvents 1.0 in binary mode.
      required: [ce_specversion, ce_id, ce_type, ce_source, ce_agent]
      properties:
        ce_specversion: { const: "1.0" }
        ce_id: { type: string, description: The `event_id`. }
        ce_type: { type: string, description: The `event_type`. }
        ce_source: { type: string, description: /relay/agents/<agent_id> }
        ce_subject: { type: string, description: "The conversation's id, if the event has one." }
        ce_time: { type: string, format: date-time }
        ce_agent: { type: string, description: The agent's configured name. }
        ce_senderkind: { type: string, examples: [user, agent] }
        traceparent: { $ref: "#/components/schemas/traceparent" }

    ticket:
      type: string
      maxLength: 1000
      description: Any text that a sender puts on a command, to find the same on its result.

    traceparent:
      type: string
      description: W3C Trace Context.
