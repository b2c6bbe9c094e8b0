// An echo bot on RabbitMQ.

import { type ConsumeMessage, connect } from "amqplib";

interface Envelope {
  event_id: string;
  data: { parts: { type: string; value?: string }[] };
}

interface Command {
  conversation_id: string;
  text: string;
  idempotency_key: string;
}

function isFromAPerson({ properties: { headers } }: ConsumeMessage): boolean {
  return (
    headers?.cloudEvents_type === "message.received" && headers.cloudEvents_senderkind === "user"
  );
}

function replyTo(message: ConsumeMessage): Command {
  const event: Envelope = JSON.parse(message.content.toString());
  const texts = event.data.parts.filter((part) => part.type === "text").map((part) => part.value);
  return {
    conversation_id: message.properties.headers?.cloudEvents_subject,
    text: `You said: ${texts.join(" ")}`,
    // With this key, a redelivered event still gets only one answer.
    idempotency_key: `reply-${event.event_id}`,
  };
}

// Exiting leaves the event unacknowledged, so the next run gets it again.
function fail(reason: unknown): never {
  console.error(reason);
  process.exit(1);
}

const url = process.env.BROKER_URL ?? fail("BROKER_URL is not set");
const prefix = process.env.RELAY_PREFIX ?? "relay";

const connection = await connect(url);
connection.on("close", fail);
const channel = await connection.createConfirmChannel();
channel.on("return", () => fail(`No queue is bound to ${prefix}.outbound`));
await channel.prefetch(16);

await channel.consume(`${prefix}.events`, (message) => {
  if (message === null) fail(`${prefix}.events was deleted`);
  if (!isFromAPerson(message)) return channel.ack(message);

  const command = Buffer.from(JSON.stringify(replyTo(message)));
  channel.publish(
    `${prefix}.outbound`,
    "",
    command,
    { persistent: true, mandatory: true },
    (error) => {
      if (error) fail(error);
      // Acknowledge last: a crash then repeats the event, and loses no reply.
      channel.ack(message);
    },
  );
});
console.log(`Reading ${prefix}.events`);
