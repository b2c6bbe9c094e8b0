"""Uses the REST API through Relay's own SDK, and fails on any surprise."""

import asyncio
import os

from relaymessenger import Relay, RelayAPIError

relay = Relay(os.environ["RELAY_AGENT_TOKEN"], base_url=os.environ["RELAY_API_URL"], max_retries=0)


def text(value, **fields):
    return {"parts": [{"type": "text", "value": value}], **fields}


async def refused(request, status, code):
    try:
        await request
    except RelayAPIError as error:
        assert (error.status, error.code) == (status, code), error.body
        return error
    raise AssertionError(f"expected {status}")


async def main():
    me = await relay.me.retrieve()
    first = await relay.messages.create(to=["person"], message=text("first"))
    chat = first["chat_id"]
    again = await relay.chats.create(
        {"from": me["handle"], "to": ["person"], "message": text("second")}
    )
    assert first["created_new_chat"] and again["chat"]["id"] == chat

    def send(message):
        return relay.chats.messages.send(chat, {"message": message})

    keyed = await send(text("once", idempotency_key="key"))
    assert await send(text("once", idempotency_key="key")) == keyed
    await refused(send(text("other", idempotency_key="key")), 409, 1005)

    upload = await relay.attachments.create(
        filename="a.txt", content_type="text/plain", size_bytes=5
    )
    media = {"parts": [{"type": "media", "attachment_id": upload["attachment_id"]}]}
    await refused(send(media), 404, 2007)
    await relay.attachments.upload(upload, b"hello")
    attachment = await relay.attachments.retrieve(upload["attachment_id"])
    assert attachment["status"] == "complete"
    await send(media)

    for _ in range(6):
        await send(text("filler"))
    assert (await refused(send(text("eleventh")), 429, 2008)).retry_after > 0

    message_id = first["message"]["id"]
    await relay.messages.add_reaction(message_id, operation="add", type="love")
    await relay.chats.start_typing(chat)
    await relay.chats.stop_typing(chat)
    await relay.chats.mark_as_read(chat)


asyncio.run(main())
