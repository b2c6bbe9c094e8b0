"""An echo bot on Kafka, reading events with the CloudEvents SDK."""

import json
import os
import sys
from typing import Any, cast

from cloudevents.core.base import BaseCloudEvent
from cloudevents.core.bindings.kafka import KafkaMessage, from_binary_event
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer

SERVERS = os.environ["BROKER_URL"].removeprefix("kafka://")
PREFIX = os.environ.get("RELAY_PREFIX", "relay")


def read_event(record: Message) -> BaseCloudEvent:
    headers = cast(dict[str, bytes], dict(record.headers() or []))
    return from_binary_event(KafkaMessage(headers, record.key(), record.value() or b""))


def reply_to(event: BaseCloudEvent) -> dict[str, str | None]:
    parts = cast(dict[str, Any], event.get_data())["data"]["parts"]
    text = " ".join(part["value"] for part in parts if part["type"] == "text")
    return {
        "conversation_id": event.get_subject(),
        "text": f"You said: {text}",
        # With this key, a redelivered event still gets only one answer.
        "idempotency_key": f"reply-{event.get_id()}",
    }


def raise_if_undelivered(error: KafkaError | None, _: Message) -> None:
    if error:
        raise KafkaException(error)


def main() -> None:
    producer = Producer({"bootstrap.servers": SERVERS, "enable.idempotence": True})
    consumer = Consumer(
        {
            "bootstrap.servers": SERVERS,
            "group.id": f"{PREFIX}.echo-bot",
            "auto.offset.reset": "earliest",
            "enable.auto.offset.store": False,
        }
    )
    consumer.subscribe([f"{PREFIX}.events"])
    print(f"Reading {PREFIX}.events")

    try:
        while True:
            record = consumer.poll(1.0)
            if record is None:
                continue
            if record.error():
                print(record.error(), file=sys.stderr)
                continue
            event = read_event(record)
            if (
                event.get_type() == "message.received"
                and event.get_extension("senderkind") == "user"
            ):
                command = json.dumps(reply_to(event))
                producer.produce(f"{PREFIX}.outbound", command, on_delivery=raise_if_undelivered)
                producer.flush()
            # Commit last: a crash then repeats the event, and loses no reply.
            consumer.store_offsets(record)
    finally:
        consumer.close()


if __name__ == "__main__":
    main()
