"""A webhook receiver that verifies with Relay's own SDK. Its argument is the port."""

import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from relaymessenger import Relay, WebhookVerificationError

relay = Relay(
    os.environ["RELAY_AGENT_TOKEN"],
    base_url=os.environ["RELAY_API_URL"],
    webhook_secret=os.environ["RELAY_WEBHOOK_SECRET"],
)


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        try:
            event = relay.webhooks.unwrap(body, headers=dict(self.headers))
        except WebhookVerificationError:
            self.send_response(401)
        else:
            print("verified", event["event_id"])
            self.send_response(204)
        self.end_headers()


server = HTTPServer(("127.0.0.1", int(sys.argv[1])), Receiver)
print("listening")
server.serve_forever()
