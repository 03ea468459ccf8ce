"""An HTTP proxy on loopback that adds latency, logs requests and injects faults.

    python tests/cloud/proxy.py PORT SERVER_PORT

It is set by posting JSON to /_proxy/NAME, which calls that method of `Settings`. Each connection
has a thread, and bodies are spliced within the kernel, so it takes little from a benchmark.
"""

import contextlib
import fcntl
import http
import json
import os
import re
import socket
import socketserver
import struct
import sys
import threading
import time
from dataclasses import dataclass

CONTROL = "/_proxy/"
PIPE_BYTES = 1 << 20
ERRORS = {403: "AccessDenied", 429: "TooManyRequests", 500: "InternalError", 503: "SlowDown"}
IGNORED = {"ignore_range": "range", "ignore_if_match": "if-match"}
FAULTS = {*ERRORS, *IGNORED, "reset", "short_body", "stall", "stall_body", "strip_etag"}


@dataclass
class Rule:
    fault: int | str | None = None
    times: int | None = None
    match: str = ""
    method: str | None = None
    after: int = 0
    seconds: float | None = None

    def take(self, method, target):
        """Count a request, and return whether it gets the fault."""
        if self.times == 0 or self.method not in (None, method):
            return False
        if not re.search(self.match, target):
            return False
        if self.after:
            self.after -= 1
            return False
        if self.times is not None:
            self.times -= 1
        return True


class Settings:
    """What all connections share. Any thread may call it."""

    def __init__(self):
        self.lock = threading.Lock()
        self.released = threading.Event()
        self.delay = 0
        self.rules = []
        self.log = []

    def latency(self, seconds):
        self.delay = seconds

    def inject(self, **rule):
        with self.lock:
            self.rules.append(Rule(**rule))

    def requests(self, clear):
        with self.lock:
            log = list(self.log)
            if clear:
                self.log.clear()
        return log

    def reset(self):
        with self.lock:
            self.released.set()
            self.released = threading.Event()
            self.delay = 0
            self.rules.clear()
            self.log.clear()

    def admit(self, method, target, headers):
        """Log a request. Return its entry, to be filled in, and the first rule that takes it."""
        path, _, query = target.partition("?")
        with self.lock:
            rule = next((each for each in self.rules if each.take(method, target)), Rule())
            entry = {"method": method, "path": path, "query": query, "range": headers.get("range")}
            entry |= {"status": None, "bytes": 0, "fault": rule.fault, "time": time.monotonic()}
            self.log.append(entry)
        return entry, rule


class Peer:
    """A socket, read so that no byte is taken before it is wanted."""

    def __init__(self, connection):
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def read(self, count):
        data = self.socket.recv(count, socket.MSG_WAITALL) if count else b""
        if len(data) < count:
            raise ConnectionError
        return data

    def read_until(self, end):
        data = b""
        while not data.endswith(end):
            ahead = self.socket.recv(4096, socket.MSG_PEEK)
            if not ahead:
                raise ConnectionError
            found = (data + ahead).find(end)
            data += self.read(len(ahead) if found < 0 else found + len(end) - len(data))
        return data

    def read_head(self):
        """Return the first line, and the headers by their names in lower case."""
        first, *lines = self.read_until(b"\r\n\r\n")[:-4].decode("latin-1").split("\r\n")
        pairs = (line.split(":", 1) for line in lines)
        return first, {name.lower(): value.strip() for name, value in pairs}

    def read_chunks(self):
        body = b""
        while True:
            size = int(self.read_until(b"\r\n"), 16)
            body += self.read(size + 2)[:size]
            if not size:
                return body

    def send(self, first, headers, body=b""):
        lines = [first, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        self.socket.sendall("\r\n".join(lines).encode("latin-1") + body)

    def is_closed(self):
        try:
            return not self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False


def signed_again(method, target, headers):
    """Return the headers with a new S3 signature, which covered one that is now gone."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    keys = Credentials(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
    request = AWSRequest(method, f"http://{headers['host']}{target}", headers)
    S3SigV4Auth(keys, "s3", os.environ["AWS_REGION"]).add_auth(request)
    return dict(request.headers.items())


class Connection(socketserver.BaseRequestHandler):
    """One client's connection, with one of its own to the server."""

    def setup(self):
        self.settings = self.server.settings
        self.client = Peer(self.request)
        self.origin = None
        self.pipe_out, self.pipe_in = os.pipe()
        with contextlib.suppress(PermissionError):  # a user's pipes have a limit in all
            fcntl.fcntl(self.pipe_in, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    def finish(self):
        os.close(self.pipe_out)
        os.close(self.pipe_in)
        if self.origin:
            self.origin.socket.close()

    def handle(self):
        with contextlib.suppress(ConnectionError):
            while True:
                self._serve()

    def _serve(self):
        first, headers = self.client.read_head()
        method, target, _ = first.split(" ")
        if headers.pop("expect", None):
            self.client.send("HTTP/1.1 100 Continue", {})
        body = self.client.read(int(headers.get("content-length", 0)))
        if target.startswith(CONTROL):
            result = getattr(self.settings, target.removeprefix(CONTROL))(**json.loads(body))
            self._answer(method, 200, json.dumps(result))
            return

        entry, rule = self.settings.admit(method, target, headers)
        if self.settings.delay:
            time.sleep(self.settings.delay)
        if rule.fault in ERRORS:
            entry["status"] = rule.fault
            text = f"<Error><Code>{ERRORS[rule.fault]}</Code><Message>Injected</Message></Error>"
            self._answer(method, rule.fault, text)
            return
        if rule.fault == "reset":
            self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.request.close()
            raise ConnectionError
        if rule.fault == "stall":
            self.settings.released.wait(rule.seconds)
        if rule.fault in IGNORED:
            headers.pop(IGNORED[rule.fault], None)
            if headers.get("authorization", "").startswith("AWS4"):
                headers = signed_again(method, target, headers)
        if self.origin is None or self.origin.is_closed():
            self.origin = Peer(socket.create_connection(self.server.origin))
        self.origin.send(first, headers, body)
        self._relay(entry, rule)

    def _answer(self, method, status, text):
        first = f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}"
        body = b"" if method == "HEAD" else text.encode()
        self.client.send(first, {"content-length": len(text)}, body)

    def _relay(self, entry, rule):
        """Pass the server's response on."""
        first, headers = self.origin.read_head()
        entry["status"] = int(first.split(" ")[1])
        has_body = entry["method"] != "HEAD" and entry["status"] not in (204, 304)
        held = None
        if has_body and headers.pop("transfer-encoding", None):
            held = self.origin.read_chunks()
            headers["content-length"] = len(held)
        if rule.fault == "strip_etag":
            headers.pop("etag", None)
        self.client.send(first, headers)

        size = int(headers["content-length"]) if has_body else 0
        middle = size // 2 if rule.fault in ("short_body", "stall_body") else size
        self._pass_on(entry, middle, held)
        if rule.fault == "short_body":
            raise ConnectionError
        if rule.fault == "stall_body":
            self.settings.released.wait(rule.seconds)
        self._pass_on(entry, size, held)
        if headers.get("connection") == "close":
            raise ConnectionError

    def _pass_on(self, entry, end, held):
        """Send the body up to `end`. Bytes are logged first, so a client never has more."""
        if held is not None:
            piece = held[entry["bytes"] : end]
            entry["bytes"] = end
            self.request.sendall(piece)
        while entry["bytes"] < end:
            count = os.splice(self.origin.socket.fileno(), self.pipe_in, end - entry["bytes"])
            if not count:
                raise ConnectionError
            entry["bytes"] += count
            while count:
                count -= os.splice(self.pipe_out, self.request.fileno(), count)


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 4096

    def __init__(self, port, server_port):
        super().__init__(("127.0.0.1", port), Connection)
        self.origin = ("127.0.0.1", server_port)
        self.settings = Settings()


if __name__ == "__main__":
    Proxy(*map(int, sys.argv[1:])).serve_forever()
