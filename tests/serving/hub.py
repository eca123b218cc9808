"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Routes(BaseHTTPRequestHandler):
    """Those that a download needs. A large file comes in eight pieces, each after a pause."""

    def do_HEAD(self, body=False):
        path = self.path.partition("?")[0]
        named = re.search(r"[0-9a-f]{40}", path)
        commit = named[0] if named else list(self.server.commits)[-1]
        files = {file.name: file for file in self.server.commits[commit].iterdir()}
        if "/resolve/" in path:
            data = files[path.rpartition("/")[2]].read_bytes()
        elif "/tree/" in path:
            entry = {"type": "file", "oid": "0" * 40}
            data = json.dumps([entry | {"path": name, "size": f.stat().st_size} for name, f in files.items()]).encode()
        else:
            data = json.dumps({"id": "org/tiny", "sha": commit, "siblings": [{"rfilename": n} for n in files]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        pieces = 8 if len(data) > 50 << 20 else 1
        for piece in range(pieces * body):
            if pieces > 1 and self.server.closing.wait(self.server.pause):
                return
            self.wfile.write(data[len(data) * piece // pieces : len(data) * (piece + 1) // pieces])

    def do_GET(self):
        self.do_HEAD(body=True)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, pause):
        super().__init__(("127.0.0.1", 0), _Routes)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.pause, self.closing = {}, pause, threading.Event()

    def push(self, folder):
        """Returns the commit, which `main` now names."""
        commit = str(len(self.commits) + 1) * 40
        self.commits[commit] = folder
        return commit


@contextmanager
def local_hub(folder, pause=0):
    with Hub(pause) as hub:
        hub.push(folder)
        threading.Thread(target=hub.serve_forever, args=(0.02,)).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
