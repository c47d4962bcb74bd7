"""A hub on loopback, which serves folders as commits and takes uploads."""

import base64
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
        self.private, self.uploads = {}, {}  # by repository: whether it is, and the files that it was sent

    def receive(self, path, body):
        """The status and the answer to a POST."""
        if refused := next((status for ending, (status, _) in self.refusals.items() if path.endswith(ending)), None):
            return refused, {"error": "refused"}
        if path == "/api/repos/create":
            asked = json.loads(body)
            if (repository := f"{asked['organization']}/{asked['name']}") in self.private:
                return 409, {"error": "it exists"}
            self.private[repository] = asked.get("private") or asked.get("visibility") == "private"
            return 200, {"url": f"{self.url}/{repository}"}
        if path.endswith("/preupload/main"):
            listed = json.loads(body)["files"]
            return 200, {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in listed]}
        if path.endswith("/commit/main"):
            repository = path.removeprefix("/api/models/").removesuffix("/commit/main")
            sent = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.uploads.setdefault(repository, {}).update({f["path"]: base64.b64decode(f["content"]) for f in sent})
            return 200, {"commitUrl": f"{self.url}/{repository}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return (200 if path == "/api/validate-yaml" else 404), {}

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
        if (repository := f"{owner}/{name}") in self.private and not action:
            siblings = [{"rfilename": name} for name in self.uploads.get(repository, ())]
            return (
                200,
                {},
                json.dumps({"id": repository, "private": self.private[repository], "siblings": siblings}).encode(),
            )
        if (refs := self.refs.get(repository)) is None:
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

            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                status, answer = hub.receive(unquote(urlsplit(self.path).path), body)
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            def log_message(self, *args):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            self.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()
