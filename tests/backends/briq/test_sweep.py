"""`sweep()` and its command, over HTTP against a loopback server."""

import json
import math
import subprocess
import sys

import pytest

from smolagents_briq import BriqBackend, BriqExecutor, ExecutorError, SetupError, TransportError, _cli, sweep
from support.briq_server import KEY, BriqServer
from support.fake_briq import forbidden, rate_limited, timestamp
from support.helpers import ROOT, start_script

OURS = "smolagents-0123456789abcdef"
HOUR = 3600


def leave_behind(cloud, *, name=OURS, idle=3 * HOUR, owner=None, **row):
    id = cloud.client().create_sandbox(name=name, env=owner and {"SMOLAGENTS_BRIQ_OWNER": owner}).id
    cloud.rows[id].update({"createdAt": timestamp(9 * HOUR), "lastUsedAt": timestamp(idle), **row})
    return id


def test_a_killed_hosts_sandbox_is_swept(cloud, tmp_path):
    (tmp_path / "briq_cloud.py").write_text("from support.briq_server import HttpBriq as Briq")
    source = """
        import sys
        from smolagents_briq import BriqBackend, BriqExecutor
        executor = BriqExecutor(backend=BriqBackend(owner="web-1"))
        print(executor.sandbox.id, flush=True)
        sys.stdin.read()
    """
    with BriqServer(cloud) as server:
        with start_script(source, cwd=tmp_path, env=server.environment, stdin=subprocess.PIPE) as host:
            id = host.stdout.readline().strip()
            host.kill()
        machine = cloud.machines[id]
        assert machine.processes()
        command = [f"{sys.prefix}/bin/smolagents-briq", "sweep", "--idle", "0s", "--owner", "web-1", "--destroy"]
        env = {**server.environment, "PYTHONPATH": f"{tmp_path}:{ROOT}/tests"}
        output = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert id in output and not cloud.machines and not machine.processes()


def test_only_our_idle_sandboxes_are_taken(server, memory_cloud):
    taken = [leave_behind(memory_cloud), leave_behind(memory_cloud, lastUsedAt=None, owner="a")]
    for name in ("postgres", "smolagents-db", f"{OURS}0", OURS[:-1], f"my-{OURS}", OURS.replace("f", "g"), None):
        leave_behind(memory_cloud, name=name)
    for last_use in (timestamp(HOUR), timestamp(-HOUR), "yesterday", "", 0, "2020-01-01T00:00:00", "2020-01-01"):
        leave_behind(memory_cloud, lastUsedAt=last_use)
    leave_behind(memory_cloud, lastUsedAt=None, createdAt=timestamp(60))
    old = {"id": "bq_x", "name": OURS, "createdAt": timestamp(9 * HOUR), "lastUsedAt": None}
    changes = [{"id": "../keys"}, {"id": 7}, {"name": OURS + "\n"}, {"state": "destroyed"}, {"createdAt": None}]
    server.other_rows = [None, [], "row", {}, {"id": "bq_x", "name": OURS}, *(old | change for change in changes)]
    everything = set(memory_cloud.machines)
    assert sweep(idle=2 * HOUR) == taken and set(memory_cloud.machines) == everything
    assert sweep(idle=2 * HOUR, destroy=True) == taken and set(memory_cloud.machines) == everything - set(taken)
    assert memory_cloud.clients[-1]._is_closed


def test_an_owner_selects_exactly_its_own(server, memory_cloud):
    for owner in ("web-10", "Web-1", None):
        leave_behind(memory_cloud, owner=owner)
    leave_behind(memory_cloud, env={"SMOLAGENTS_BRIQ_OWNER": {"secret": "web-1"}})
    backend = BriqBackend(owner="web-1", env={"A": "b"})
    with BriqExecutor(backend=backend) as executor:
        assert sweep(idle=0, owner="web-1") == [executor.sandbox.id]
        assert sweep(idle=HOUR, owner="web-1") == []
    assert "owner='web-1'" in repr(backend)


def test_the_command_prints_a_table_and_changes_nothing(server, memory_cloud, capsys):
    leave_behind(memory_cloud, owner="web-1", costCentsSoFar=123)
    leave_behind(memory_cloud, owner="\x1b[2J", costCentsSoFar="much", idle=48 * HOUR)
    assert _cli.main(["sweep", "--idle", "2h"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "ID         STATE    OWNER  IDLE  COST (EUR)",
        "bq_000001  running  web-1  3.0h  1.23",
        "bq_000002  running  -      2.0d  -",
        "Nothing was changed. Add --destroy to destroy these.",
    ]
    assert _cli.main(["sweep", "--idle", "2.5d", "--destroy"]) == 0
    assert "No sandbox" in capsys.readouterr().out and len(memory_cloud.machines) == 2


def test_one_failed_destroy_does_not_stop_the_rest(server, memory_cloud, capsys):
    stuck, *_ = [leave_behind(memory_cloud) for _ in range(3)]
    server.other_rows = [{**memory_cloud.rows[stuck], "id": "bq_gone_since"}]
    memory_cloud.inject("destroy", forbidden)
    memory_cloud.inject("destroy", rate_limited)
    assert _cli.main(["sweep", "--idle", "1m", "--destroy"]) == 1
    assert f"1 of 4 sandboxes could not be destroyed. Sweep again.\n{stuck}: forbidden" in capsys.readouterr().err
    assert list(memory_cloud.machines) == [stuck]
    memory_cloud.inject("destroy", forbidden)
    with pytest.raises(ExecutorError, match=stuck):
        sweep(idle=60, destroy=True)


def envelope(message):
    return json.dumps({"error": {"code": "some_code", "message": message}})


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        ((401, {}, envelope(f"{KEY} is revoked")), SetupError, r"refused the key.*401.*\*\*\* is revoked"),
        ((429, {"retry-after": "17"}, envelope("Slow down")), TransportError, "rate limit.*in 17 s"),
        ((429, {}, ""), TransportError, "rate limit.*later"),
        ((500, {}, envelope("Oops" * 999)), TransportError, "500.*Oops"),
        ((302, {"location": "/elsewhere"}, ""), SetupError, "redirect"),
        *(((status, {}, "<html>" * 999), TransportError, f"{status}.*proxy") for status in (200, 403, 502)),
        *(((200, {}, body), TransportError, "not briq's listing") for body in ("[]", "{}", '{"briqs": null}')),
    ],
)
def test_a_failed_listing_gets_a_short_true_message(server, capsys, answer, kind, message):
    server.answer = answer
    with pytest.raises(kind, match=message):
        sweep(idle=HOUR, destroy=True)
    assert _cli.main(["sweep", "--idle", "1h"]) == 1
    output = capsys.readouterr()
    assert not output.out and len(output.err) < 300 and "<html>" not in output.err
    assert server.paths == ["/v1/briqs"] * 2


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("BRIQ_API_KEY", "", "BRIQ_API_KEY is not set"),
        ("BRIQ_API_KEY", "two words", "holds a space"),
        ("BRIQ_API_KEY", "wrong", "refused the key"),
        ("BRIQ_API_URL", "{url}/v1", "only a scheme"),
        ("BRIQ_API_URL", "{url}x", "not a valid address"),
    ],
)
def test_a_bad_setting_is_named(server, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value.format(url=server.environment["BRIQ_API_URL"]))
    with pytest.raises(SetupError, match=message):
        sweep(idle=HOUR)


def test_a_server_that_hangs_up_is_named(server, monkeypatch):
    monkeypatch.setattr(server, "verify_request", lambda *details: False)
    with pytest.raises(TransportError, match=r"no answer from http://127\.0\.0\.1"):
        sweep(idle=HOUR)


def test_bad_arguments_are_refused_before_any_request(server):
    for idle in (-1, math.nan, math.inf, "2h", None, True):
        with pytest.raises(ValueError, match="idle must be"):
            sweep(idle=idle, destroy=True)
    for owner in ("", "a b", "{{briq:db}}", "x" * 64, "a\n", 7):
        for function in (BriqBackend, lambda owner: sweep(idle=HOUR, owner=owner)):
            with pytest.raises((TypeError, ValueError), match="owner must be"):
                function(owner=owner)
    with pytest.raises(TypeError, match="True or False"):
        sweep(idle=HOUR, destroy="no")
    with pytest.raises(ValueError, match="Pass owner="):
        BriqBackend(env={"SMOLAGENTS_BRIQ_OWNER": "x"})
    for arguments in ([], ["--idle", "2"], ["--idle=-2h"], ["--idle", "2h", "--d"]):
        with pytest.raises(SystemExit):
            _cli.main(["sweep", *arguments])
    assert not server.paths
