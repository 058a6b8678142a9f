import http.server
import io
import json
import os
import re
import subprocess
import sys
import threading

import analyst
import coder
import pandas as pd
import pytest

from smolagents_briq import BriqBackend
from support.helpers import ROOT, require_isolation


def quickstart(*arguments, **variables):
    env = {name: value for name, value in os.environ.items() if name != "BRIQ_API_KEY"} | variables
    command = [sys.executable, ROOT / "docs/examples/quickstart.py", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.fixture
def endpoint():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            code = f"final_answer({[self.path, body['model'], self.headers['Authorization']]})"
            choice = {"message": {"role": "assistant", "content": f"<code>{code}</code>"}}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}).encode()
            )

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_the_quickstart_with_a_named_model(endpoint):
    require_isolation()
    stdout = quickstart("--model", "tiny", "--api-base", endpoint, OPENAI_API_KEY="key").stdout
    assert re.search("under (bubblewrap|landlock)", stdout)
    assert "Answer: ['/v1/chat/completions', 'tiny', 'Bearer key']" in stdout


def test_the_quickstart_takes_landlock_where_there_is_no_bubblewrap(endpoint):
    require_isolation("landlock")
    stdout = quickstart("--model", "tiny", "--api-base", endpoint, PATH="/nowhere").stdout
    assert "under landlock" in stdout and "Answer: ['/v1/chat/completions', 'tiny'," in stdout


def test_only_scripted_actions_run_without_isolation(endpoint, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import landlockpy\nlandlockpy.abi_version = lambda: 0")
    neither = {"PATH": "/nowhere", "PYTHONPATH": str(tmp_path)}
    stdout = quickstart(**neither).stdout
    assert (
        "scripted" in stdout and "without isolation" in stdout and "Answer: {'last': 4181, 'sum': 10945}" in stdout
    )
    refused = quickstart("--model", "tiny", "--api-base", endpoint, **neither)
    assert refused.returncode == 1 and "needs bubblewrap" in refused.stderr and "Answer" not in refused.stdout


def test_the_quickstart_on_briq(tmp_path):
    (tmp_path / "briq_cloud.py").write_text("from support import fake_briq\nBriq = fake_briq.Cloud().client")
    stdout = quickstart(BRIQ_API_KEY="key", PYTHONPATH=f"{tmp_path}:{ROOT / 'tests'}").stdout
    assert "Sandbox: briq" in stdout and "'sum': 10945" in stdout


@pytest.mark.parametrize("place", ["briq", "local"])
def test_the_analyst(place, cloud, tmp_path):
    if place == "local":
        require_isolation()
    csv = analyst.make_csv()
    (tmp_path / "sales.csv").write_bytes(csv)
    table, chart = analyst.analyse(tmp_path, BriqBackend(client=cloud.client()) if place == "briq" else None)
    sales = pd.read_csv(io.BytesIO(csv))
    assert len(csv) > 5_000_000 and chart.size == (640, 480)
    assert table.shape == (12, 3) and table.index[0] == pd.Period("2026-01")
    assert table["north"].sum() == sales[sales.store.isin([1, 4])].amount.sum()


def test_the_coder(backend, tmp_path):
    coder.make_project(tmp_path)
    answer, changes = coder.fix(tmp_path, backend)
    assert answer.startswith("1 passed") and repr(changes) == "1 modified"
    assert "+    return sum(numbers) / len(numbers)" in changes.diff and "//" in (tmp_path / "stats.py").read_text()
    changes.apply()
    assert "//" not in (tmp_path / "stats.py").read_text()
