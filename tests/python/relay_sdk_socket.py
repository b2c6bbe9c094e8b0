"""An echo bot on Relay's own SDK. After a FULL sync it says what history held."""

import asyncio
import os

from relaymessenger import Relay

relay = Relay(os.environ["RELAY_AGENT_TOKEN"], base_url=os.environ["RELAY_API_URL"])


async def say(chat_id, text, **fields):
    message = {"parts": [{"type": "text", "value": text}], **fields}
    await relay.chats.messages.send(chat_id, {"message": message})


async def on_event(event, _context):
    if event["event_type"] == "message.received":
        message = event["data"]
        await say(
            message["chat_id"],
            "echo: " + message["parts"][0]["value"],
            idempotency_key="reply-" + event["event_id"],
            reply_to={"message_id": message["id"]},
        )


async def on_full_sync(_context):
    for chat in (await relay.chats.list_chats())["chats"]:
        texts, cursor = [], None
        while not texts or cursor:
            page = await relay.chats.messages.list(chat["id"], limit=3, cursor=cursor)
            texts += [message["parts"][0]["value"] for message in page["messages"]]
            cursor = page["next_cursor"]
        await say(chat["id"], "history: " + " ".join(texts))


asyncio.run(
    relay.websocket.run(on_event=on_event, on_full_sync=on_full_sync, min_reconnect_delay=0.01)
)
