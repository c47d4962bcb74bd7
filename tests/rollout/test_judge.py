"""docs/judge.py against a mock of an OpenAI-compatible server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from minirl import MinirlError
from tests import toys

JUDGE = Path(__file__).parents[2] / "docs/judge.py"
SAID = ['{"grade": 1}', '{"grade": 4}', '{"grade": 9}', "I cannot say."]  # by the prompt's number


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers["Authorization"], body))
            said = SAID[int(json.loads(body["messages"][1]["content"])["prompt"][1:])]
            self.send_response(200 if len(server.requests) <= server.budget else 429)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": said}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.budget = [], 24
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_grades_become_rewards_and_a_refusal_loses_no_step(train, tmp_path, server, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sesame")
    rows = toys.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Q{n}"} for n in range(4)])
    args = f"{{url: 'http://127.0.0.1:{server.server_port}/v1', model: wise, criterion: Be kind., at_once: 2}}"
    overrides = f"data.path={rows}", f"rewards.low.function={JUDGE}:make_judge", f"rewards.low.args={args}"
    with pytest.raises(MinirlError, match=r"rewards\.low\.function raised HTTPError: HTTP Error 429"):
        train("grpo", *overrides, "train.steps=3")
    assert [(line["reward"], line["unrated_fraction"]) for line in toys.lines(tmp_path / "run")] == [(0.375, 0.5)] * 2
    path, key, body = server.requests[0]
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer sesame", "wise")
    assert "Be kind." in body["messages"][0]["content"]
    assert "sesame" not in (tmp_path / "run/config.yaml").read_text()
    server.budget = 1000
    assert train("grpo", *overrides, "train.steps=3").step == 3
