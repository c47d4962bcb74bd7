"""A hub on loopback, which serves folders as commits."""

import contextlib
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class MockHub:
    def __init__(self, storage):
        self.storage, self.url = Path(storage), None
        self.refs = {}  # by repository: the commit of each branch, tag and commit
        self.refusals = {}  # by the end of a request's path: a status and the hub's name for the error

    def push(self, repository, folder, ref="main"):
        commit = hashlib.sha1(f"{repository}{len(list(self.storage.glob('*')))}".encode()).hexdigest()
        shutil.copytree(folder, self.storage / commit)
        self.refs.setdefault(repository, {}).update({ref: commit, commit: commit})
        return commit

    def answer(self, path):
        """The status, the headers and the body."""
        for ending, (status, code) in self.refusals.items():
            if path.endswith(ending):
                return status, {"X-Error-Code": code} if code else {}, b""
        owner, name, action, revision, file = [*path.removeprefix("/api/models")[1:].split("/", 4), "", "", "", ""][:5]
        if (refs := self.refs.get(f"{owner}/{name}")) is None:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (commit := refs.get(revision or "main")) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        folder, headers = self.storage / commit, {"X-Repo-Commit": commit}
        if action in ("", "revision"):
            siblings = [{"rfilename": each.name} for each in folder.iterdir()]
            return 200, headers, json.dumps({"id": f"{owner}/{name}", "sha": commit, "siblings": siblings}).encode()
        if action == "tree" and not file:
            listed = [
                {"type": "file", "path": p.name, "size": p.stat().st_size, "oid": p.name} for p in folder.iterdir()
            ]
            return 200, headers, json.dumps(listed).encode()
        if action != "resolve" or not (folder / file).is_file():
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        body = (folder / file).read_bytes()
        return 200, headers | {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body

    @contextlib.contextmanager
    def serving(self):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_HEAD(self):
                status, headers, body = hub.answer(unquote(urlsplit(self.path).path))
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                return body

            def do_GET(self):
                self.wfile.write(self.do_HEAD())

            def log_message(self, *args):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            self.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()
