"""Small tar files, and a loopback HTTP server and proxy whose responses a test controls."""

import http.client
import http.server
import io
import tarfile
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ddp_tutorial import stream_shards


def tar_bytes(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return file.getvalue()


def tar_of_labels(labels):
    """Return a tar with one sample for each label. Each sample takes 1,024 bytes."""
    return tar_bytes((f"{label}.cls", b"%d" % label) for label in labels)


def write_file(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data.encode() if isinstance(data, str) else data)


def decode_label(sample):
    return {"label": int(sample["cls"])}


def streamed_labels(shards, **options):
    """Stream one epoch, and return its labels in sorted order."""
    stream = stream_shards(shards, global_batch_size=10, decode=decode_label, **options)
    return sorted(label for batch in stream for label in batch["label"].tolist())


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.file = Path(unquote(urlsplit(self.path).path[1:]))
        self.server.requests.append(self)
        self.attempt = len(self.server.requests_for(self.file.name))  # Counts from 1.
        with suppress(ConnectionError):
            self.server.respond(self)

    def reply(self, status, body=b"", **headers):
        """In a header's name, _ stands for -. A value of None omits the header."""
        self.send_response_only(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def send_file(self, max_bytes=None, ranges=True, **headers):
        """Close the connection after `max_bytes`. Without `ranges`, ignore the Range header."""
        if not self.file.is_file():
            return self.reply(404)
        data = self.file.read_bytes()
        start = 0
        if ranges and "Range" in self.headers:
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        if start >= len(data):
            return self.reply(416)
        if start:
            headers["Content_Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        headers.setdefault("Content_Length", len(data) - start)
        self.reply(206 if start else 200, data[start:][:max_bytes], **headers)

    def forward(self):
        """Act as an HTTP proxy for other loopback servers."""
        url = urlsplit(self.path)
        assert url.hostname == "127.0.0.1"
        headers = {name: value for name, value in self.headers.items() if "Proxy-" not in name}
        with closing(http.client.HTTPConnection(url.netloc)) as connection:
            connection.request("GET", url._replace(scheme="", netloc="").geturl(), headers=headers)
            response = connection.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                self.send_header(name, value)
            self.end_headers()
            while data := response.read1():
                self.wfile.write(data)


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, respond, tls_context):
        super().__init__(("127.0.0.1", 0), Handler)
        self.respond = respond
        self.requests = []
        scheme = "https" if tls_context else "http"
        self.url = f"{scheme}://127.0.0.1:{self.server_port}"
        if tls_context:
            self.socket = tls_context.wrap_socket(self.socket, server_side=True)

    def requests_for(self, name):
        return [request for request in self.requests if request.file.name == name]

    def header_values(self, name):
        return {request.headers[name] for request in self.requests}


@contextmanager
def serving(respond=Handler.send_file, tls_context=None):
    """Run a server that calls `respond(request)`. By default it serves the current folder."""
    with Server(respond, tls_context) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
