"""mq-bridge, answering each webhook after the broker's receipt. It checks no signature."""

import os

from mq_bridge import Route

URL = os.environ["BROKER_URL"]
EVENTS = os.environ["EVENTS"]

OUTPUTS: dict[str, dict[str, object]] = {
    "kafka": {
        "url": URL.removeprefix("kafka://"),
        "topic": EVENTS,
        "producer_options": [["enable.idempotence", "true"], ["linger.ms", "0"]],
    },
    "nats": {
        "url": URL,
        "stream": EVENTS.upper().replace(".", "_").replace("-", "_"),
        "subject": f"{EVENTS}.message.received",
        "deduplicate": True,
    },
    "amqp": {"url": URL, "exchange": EVENTS, "queue": EVENTS, "no_declare_queue": True},
}

# The fastest of eight pairs, with batches of 1 to 256 and 1 to 256 workers.
TUNING: dict[str, dict[str, int]] = {
    "kafka": {"batch_size": 1, "concurrency": 256},
    "nats": {"batch_size": 256, "concurrency": 1},
    "amqp": {"batch_size": 1, "concurrency": 256},
}

if __name__ == "__main__":
    scheme = URL.split(":")[0]
    listener = {
        "url": f"127.0.0.1:{os.environ['PORT']}",
        "path": "/webhooks/relay",
        "message_id_header": "webhook-id",
        "concurrency_limit": 1024,
    }
    route = {
        "input": {"http": listener},
        "output": {scheme: OUTPUTS[scheme]},
        **TUNING[scheme],
    }
    Route.from_config({"routes": {"events": route}}, "events").run()
