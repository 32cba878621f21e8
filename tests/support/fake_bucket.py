"""As much of Cloud Storage's JSON API as gcsfs and TensorStore use for a small run, on loopback."""

import json
import re
import sys
import threading
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, quote, unquote, urlsplit

SILENCE = "silence"  # the request is neither applied nor answered
LOST_REPLY = "lost reply"  # the request is applied, and the connection then closes
SILENT_SECONDS = 120


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        name = unquote(url.path.partition("/o/")[2]) or query.get("name") or query.get("prefix", "")
        if query.get("uploadType") == "multipart":
            name, body = re.search(rb'"name": (".*?"(?<!\\")).*?\n--.*?\n\n(.*)\n--', body, re.DOTALL).groups()
            name = json.loads(name)
        fault = self.server.fault(self.command, name)
        if fault == SILENCE:
            self.server.closed.wait(SILENT_SECONDS)
            return
        if isinstance(fault, int):
            status, content, headers = fault, {"error": {"code": fault, "message": HTTPStatus(fault).phrase}}, {}
        else:
            with self.server.lock:
                status, content, headers = self.answer(url.path, query, name, body)
        if fault == LOST_REPLY:
            return
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = handle_any

    def log_message(self, *_):
        pass

    def described(self, name):
        generation, content = self.server.objects[name]
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
        }

    def answer(self, path, query, name, body):
        objects = self.server.objects
        if path.startswith("/batch"):
            names = [unquote(name) for name in re.findall(r"DELETE \S*/o/(\S+)", body.decode())]
            parts = [f"--b\nHTTP/1.1 {204 if objects.pop(name, None) else 404} \n" for name in names]
            return 200, "".join([*parts, "--b--"]).encode(), {"Content-Type": "multipart/mixed; boundary=b"}
        if query.get("uploadType") == "resumable":
            return 200, {}, {"Location": f"http://{self.headers['Host']}/upload?name={quote(name)}&upload_id=1"}
        if self.command == "GET" and "/o/" not in path:
            prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
            rests = [each.removeprefix(prefix) for each in sorted(objects) if each.startswith(prefix)]
            nested = [rest for rest in rests if delimiter and "/" in rest]
            items = [self.described(prefix + rest) for rest in rests if rest not in nested]
            folders = sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in nested})
            return 200, {"kind": "storage#objects", "name": "bucket", "items": items, "prefixes": folders}, {}

        generation, content = objects.get(name, (0, None))
        if content is None and self.command != "POST":
            return 404, {"error": {"code": 404, "message": "No such object"}}, {}
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, {}, {}
        if int(query.get("ifGenerationNotMatch", -1)) == generation:
            return 304, b"", {}
        if self.command == "DELETE":
            del objects[name]
            return 204, b"", {}
        if self.command == "POST":
            objects[name] = next(self.server.generations), body
        if query.get("alt") != "media":
            return 200, self.described(name), {}
        headers = {"x-goog-generation": generation, "Content-Type": "application/octet-stream"}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        start, stop = int(wanted[1]), min(int(wanted[2] or len(content)) + 1, len(content))
        return 206, content[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client that gave up, or was killed
            super().handle_error(request, address)


@contextmanager
def fake_bucket(fault=lambda method, name: None):
    """Yields gs://bucket's objects, and the variables that send every client there and to no credential server.

    `fault` gets each request's method and object or prefix, and returns None, SILENCE, LOST_REPLY or an HTTP code.
    """
    with Server(("127.0.0.1", 0), Handler) as server:
        server.objects, server.generations, server.lock = {}, count(1), threading.Lock()
        server.fault, server.closed = fault, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        variables = dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], f"http://{address}")
        variables |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"], address)
        variables |= {
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "no-such-file",  # which ends the search for credentials
            "NO_GCE_CHECK": "true",
            "FSSPEC_GCS": '{"token": "anon"}',
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }
        try:
            yield server.objects, variables
        finally:
            server.closed.set()
            server.shutdown()
