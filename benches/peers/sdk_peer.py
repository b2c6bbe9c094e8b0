"""Relay's own SDK and a broker's client: each event is acknowledged after the broker's receipt."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

import aio_pika
import nats
from confluent_kafka import Producer
from relaymessenger import Relay

URL = os.environ["BROKER_URL"]
EVENTS = os.environ["EVENTS"]

Publish = Callable[[str, bytes], Awaitable[object]]


async def kafka() -> Publish:
    servers = URL.removeprefix("kafka://")
    producer = Producer({"bootstrap.servers": servers, "enable.idempotence": True, "linger.ms": 0})

    async def publish(event_id: str, body: bytes) -> None:
        # The SDK handles one event at a time, so blocking here holds nothing up.
        producer.produce(EVENTS, body, event_id)
        producer.flush()

    return publish


async def jetstream() -> Publish:
    context = (await nats.connect(URL)).jetstream()
    subject = f"{EVENTS}.message.received"
    return lambda event_id, body: context.publish(subject, body, headers={"Nats-Msg-Id": event_id})


async def rabbitmq() -> Publish:
    channel = await (await aio_pika.connect(URL)).channel()
    exchange = await channel.get_exchange(EVENTS)
    return lambda event_id, body: exchange.publish(
        aio_pika.Message(body, message_id=event_id, delivery_mode=2), "message.received"
    )


async def main() -> None:
    publish = await {"kafka": kafka, "nats": jetstream, "amqp": rabbitmq}[URL.split(":")[0]]()

    async def on_event(event: dict[str, Any], _context: object) -> None:
        await publish(event["event_id"], json.dumps(event, separators=(",", ":")).encode())

    async def on_full_sync(_context: object) -> None:
        raise RuntimeError("the benchmark makes no gaps")

    relay = Relay(os.environ["RELAY_AGENT_TOKEN"], base_url=os.environ["RELAY_API_URL"])
    await relay.websocket.run(on_event=on_event, on_full_sync=on_full_sync)


if __name__ == "__main__":
    asyncio.run(main())
