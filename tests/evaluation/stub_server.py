"""A stand-in for vLLM and SGLang: `stub_server.py HOST PORT SCRIPT`.

SCRIPT is a JSON file with the model card and the replies, in order. Request bodies are logged beside it.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def send_json(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def do_GET(self):
        self.send_json(200, {"data": [self.server.script["model_card"]]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.log_path.open("a") as log:
            print(json.dumps(body), file=log)
        reply = self.server.script["replies"].pop(0)
        usage = {"prompt_tokens": len(body["prompt"]) + reply.get("extra_tokens", 0), "completion_tokens": 5}
        self.send_json(reply.get("status", 200), {"choices": [reply], "usage": usage})


if __name__ == "__main__":
    host, port, script_path = sys.argv[1:4]
    server = HTTPServer((host, int(port)), Handler)
    server.script = json.loads(Path(script_path).read_text())
    server.log_path = Path(script_path).with_name("requests.jsonl")
    server.serve_forever()
