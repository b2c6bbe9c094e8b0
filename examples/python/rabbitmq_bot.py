"""An echo bot on RabbitMQ."""

import json
import os
import sys
from collections.abc import Mapping
from queue import SimpleQueue
from typing import Any, cast

import pika
from pika.spec import Basic, BasicProperties

URL = os.environ["BROKER_URL"]
PREFIX = os.environ.get("RELAY_PREFIX", "relay")


def is_from_a_person(headers: Mapping[str, Any]) -> bool:
    return (
        headers.get("cloudEvents_type") == "message.received"
        and headers.get("cloudEvents_senderkind") == "user"
    )


def reply_to(headers: Mapping[str, Any], body: bytes) -> dict[str, str]:
    parts = json.loads(body)["data"]["parts"]
    text = " ".join(part["value"] for part in parts if part["type"] == "text")
    return {
        "conversation_id": headers["cloudEvents_subject"],
        "text": f"You said: {text}",
        # With this key, a redelivered event still gets only one answer.
        "idempotency_key": f"reply-{headers['cloudEvents_id']}",
    }


def main() -> None:
    # Pika calls back on its own threads; these queues pass the results to this thread.
    events: SimpleQueue[tuple[Basic.Deliver, BasicProperties, bytes] | None] = SimpleQueue()
    verdicts: SimpleQueue[Basic.Ack | Basic.Nack | Basic.Return] = SimpleQueue()

    def stop(*_: object) -> None:
        events.put(None)

    with pika.Connection(pika.URLParameters(URL), on_close_callback=stop) as connection:
        channel = connection.channel()
        channel.confirm_delivery(lambda frame: verdicts.put(frame.method))
        channel.add_on_return_callback(lambda _, returned, *__: verdicts.put(returned))
        channel.add_on_cancel_callback(stop)
        channel.basic_qos(prefetch_count=16)
        channel.basic_consume(f"{PREFIX}.events", lambda _, *event: events.put(event))
        persistent = BasicProperties(delivery_mode=pika.DeliveryMode.Persistent)
        print(f"Reading {PREFIX}.events")

        while event := events.get():
            delivery, properties, body = event
            if properties.headers and is_from_a_person(properties.headers):
                command = json.dumps(reply_to(properties.headers, body)).encode()
                channel.basic_publish(f"{PREFIX}.outbound", "", command, persistent, mandatory=True)
                if not isinstance(verdict := verdicts.get(timeout=30), Basic.Ack):
                    sys.exit(f"The broker refused the reply: {verdict}")
            # Acknowledge last: a crash then repeats the event, and loses no reply.
            channel.basic_ack(cast(int, delivery.delivery_tag))
        sys.exit("The broker closed the connection or deleted the queue")


if __name__ == "__main__":
    main()
