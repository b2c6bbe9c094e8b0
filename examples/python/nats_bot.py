"""An echo bot on NATS JetStream."""

import asyncio
import json
import os
from urllib.parse import unquote

import nats

SERVERS = os.environ["BROKER_URL"].split(",")
PREFIX = os.environ.get("RELAY_PREFIX", "relay")


def reply_to(headers: dict[str, str], body: bytes) -> dict[str, str]:
    parts = json.loads(body)["data"]["parts"]
    text = " ".join(part["value"] for part in parts if part["type"] == "text")
    return {
        "conversation_id": unquote(headers["ce-subject"]),
        "text": f"You said: {text}",
        # With this key, a redelivered event still gets only one answer.
        "idempotency_key": f"reply-{unquote(headers['ce-id'])}",
    }


async def main() -> None:
    async with await nats.connect(SERVERS) as connection:
        jetstream = connection.jetstream()
        subject = f"{PREFIX}.events.message.received"
        events = await jetstream.pull_subscribe(subject, durable="echo-bot")
        print(f"Reading {subject}")

        while True:
            try:
                [event] = await events.fetch(1)
            except TimeoutError:
                continue
            if event.headers and event.headers.get("ce-senderkind") == "user":
                command = json.dumps(reply_to(event.headers, event.data))
                await jetstream.publish(f"{PREFIX}.outbound", command.encode())
            # Acknowledge last: a crash then repeats the event, and loses no reply.
            await event.ack()


if __name__ == "__main__":
    asyncio.run(main())
