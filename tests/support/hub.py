"""As much of Hugging Face as a download needs, on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.golden import GOLDEN


class Hub(ThreadingHTTPServer):
    """Serves the small checkpoints under the real repositories' names, at any revision."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {
            (repository, name): (GOLDEN / model / name).read_bytes()
            for repository, model in [
                ("timer-base-84m", "timer_xl"),
                ("sundial-base-128m", "sundial"),
            ]
            for name in ("config.json", "model.safetensors")
        }
        self.status = 200
        self.asked = []
        self.flowing = threading.Event()
        """While it is clear, weights stop halfway."""
        self.flowing.set()
        self.stalled = threading.Event()
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.flowing.set()
        self.shutdown()
        self.server_close()

    def commit_of(self, repository):
        """Return a hash that changes with the repository's files, as on the real hub."""
        contents = [content for key, content in sorted(self.files.items()) if key[0] == repository]
        return hashlib.sha1(b"".join(contents)).hexdigest()

    def handle_error(self, request, client_address):
        """Ignore errors, since a node that was killed leaves a broken pipe."""


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        *_, repository, _, revision, name = self.path.split("/")
        hub.asked.append((repository, revision, name))
        content = hub.files.get((repository, name), b"") if hub.status == 200 else b""
        self.send_response(200 if content else 404 if hub.status == 200 else hub.status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", hub.commit_of(repository))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        half = len(content) // 2
        self.wfile.write(content[:half])
        if self.path.endswith(".safetensors") and not self.server.flowing.is_set():
            self.server.stalled.set()
            self.server.flowing.wait()
        self.wfile.write(content[half:])

    def log_message(self, *_):
        pass
