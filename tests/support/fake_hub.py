"""The part of the Hugging Face hub that serves files, on loopback."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

MODEL = "some/model"


class Request(NamedTuple):
    client: str  # the first part of the path, which each host has of its own
    method: str
    revision: str
    filename: str


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_GET = do_HEAD

    def answer(self):
        hub = self.server
        client, _, rest = self.path[1:].partition("/")
        if not rest.startswith(f"{MODEL}/resolve/"):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        revision, filename = map(unquote, rest.split("/", 4)[3:])
        hub.requests.append(Request(client, self.command, revision, filename))
        if hub.status:
            return hub.status, {}, b""
        if (commit := hub.refs.get(revision, revision)) not in hub.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        hub.refs |= hub.moves  # a push, just after the first answer
        if (body := hub.commits[commit].get(filename)) is None:
            return 404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Hub)
        self.commits, self.refs, self.moves, self.requests = {}, {}, {}, []
        self.status, self.is_mirror = None, False

    def commit(self, folder):
        files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
        self.commits[commit := hashlib.sha1(repr(files).encode()).hexdigest()] = files
        return commit

    def variables(self, client="user", cache="hub"):
        endpoint = f"http://127.0.0.1:{self.server_port}/{client}"
        own = {"HF_HOME": str(Path("hf").absolute()), "HF_HUB_CACHE": str(Path(cache).absolute()), "HF_TOKEN": ""}
        return own | {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


@contextmanager
def fake_hub():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
