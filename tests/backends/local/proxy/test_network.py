"""`network=[...]` as a user meets it. Every name leads to loopback, where only the test's own servers listen."""

import hashlib
import shutil
import socket
import subprocess
from types import SimpleNamespace

import anyio
import psutil
import pytest
import trustme

from smolagents_briq import AsyncBriqExecutor, BriqExecutor, CodeError, LocalBackend
from support.helpers import local_backend, require_isolation, until
from support.web import Site, substituted_resolver
from support.wheels import Index


@pytest.fixture(scope="module", params=["bubblewrap", "landlock"])
def isolation(request):
    require_isolation(request.param)
    return request.param


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("web"), trustme.CA()
    (folder / "table.csv").write_text("x\n20\n22\n")
    with (
        substituted_resolver() as resolver,
        pytest.MonkeyPatch.context() as patch,
        Index(folder) as plain,
        Site(folder, authority.issue_cert("data.ok.test")) as secure,
        Site(folder) as unlisted,
    ):
        (folder / "ca.pem").write_bytes(authority.cert_pem.bytes())
        patch.setenv("SSL_CERT_FILE", str(folder / "ca.pem"))  # What the host trusts, so does the code.
        yield SimpleNamespace(
            folder=folder,
            resolver=resolver,
            plain=plain,
            unlisted=unlisted,
            urls={"http": f"http://data.ok.test:{plain.port}", "https": f"https://data.ok.test:{secure.port}"},
            hosts=[f"{host}:{site.port}" for host in ("*.ok.test", "127.0.0.1") for site in (plain, secure)]
            + [f"inside.test:{unlisted.port}"],
        )


@pytest.fixture(scope="module")
def jail(web, isolation):
    backend = LocalBackend(network=web.hosts, isolation=isolation, secret_env={"TOKEN": "hunter2"})
    with BriqExecutor(backend=backend) as executor:
        executor(
            "import os, socket, subprocess, urllib.request, httpx, requests\n"
            "def run(*command): return subprocess.run(command, text=True, stdout=-1, stderr=-2).stdout"
        )
        yield executor


CLIENTS = {
    "urllib": "urllib.request.urlopen(URL).read().decode()",
    "requests": "(response := requests.get(URL)).raise_for_status() or response.text",
    "httpx": "httpx.get(URL, follow_redirects=True).raise_for_status().text",
    "pandas": "__import__('pandas').read_csv(URL).to_csv(index=False)",
}


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_reaches_a_listed_host_unchanged(jail, web, client, scheme):
    url = f"{web.urls[scheme]}/redirect/{web.urls['https']}/table.csv"
    assert jail(f"URL = {url!r}\n{CLIENTS[client]}").output == repr("x\n20\n22\n")


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_redirect_to_another_host_is_refused_with_the_list(jail, web, client, scheme):
    url = f"{web.urls['http']}/redirect/{scheme}://other.test:{web.unlisted.port}/table.csv"
    with pytest.raises(CodeError) as caught:
        jail(f"URL = {url!r}\n{CLIENTS[client]}")
    assert f"may use only: {', '.join(web.hosts)}" in str(caught.value)
    assert web.unlisted.connections == 0 and "other.test" not in web.resolver.lookups


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("git")), reason="curl or git is missing")
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_curl_and_git_work_unchanged(jail, web, scheme):
    script = (
        "git init -q && echo hi > note && git add note && git -c user.name=a -c user.email=a@a.test commit -qm a"
    )
    (repository := web.folder / f"{scheme}-repository").mkdir(exist_ok=True)
    subprocess.run(f"rm -rf .git && {script} && git update-server-info", shell=True, cwd=repository, check=True)
    url = web.urls[scheme]
    assert jail(f"run('curl', '-sS', '{url}/table.csv?q=é')").output == repr("x\n20\n22\n")
    assert jail(f"run('git', 'clone', '-q', '{url}/{repository.name}/.git', '{scheme}')").output == "''"
    assert jail.download(f"{scheme}/note") == b"hi\n"


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is missing")
def test_the_model_is_told_once_of_a_refusal_that_the_client_does_not_explain(jail, web):
    url = f"other.test:{web.unlisted.port}"
    for scheme in ("https", "http"):  # curl shows the body of an HTTP response, but not why a tunnel was refused.
        logs = jail(f"print(run('curl', '-sS', '{scheme}://{url}'))").logs
        assert logs.count(f"{url} was refused") == logs.count(f"may use only: {web.hosts[0]}") == 1
    assert jail("print(1)").logs == "1\n"


def test_set_up_installs_from_a_listed_index(web):
    web.plain.add("acme")
    env = {"PIP_INDEX_URL": web.plain.url, "PIP_CONFIG_FILE": "/dev/null"}
    with BriqExecutor(["acme"], backend=local_backend(network=web.hosts, env=env)) as executor:
        assert executor("import acme; acme.VERSION").output == "'1.0'"


@pytest.mark.parametrize("body", ["data", "iter([data[:5], data[5:]])"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_large_body_arrives_whole(jail, web, scheme, body):
    post = f"data = bytes(range(256)) * 20_000; requests.post('{web.urls[scheme]}', data={body}).text"
    assert jail(post).output == repr(hashlib.sha256(bytes(range(256)) * 20_000).hexdigest())


def test_many_requests_at_once_all_get_their_turn(jail, web):
    fetch = f"lambda _: urllib.request.urlopen('{web.urls['http']}/table.csv').read()"
    pool = "__import__('concurrent.futures').futures.ThreadPoolExecutor(16)"
    assert jail(f"with {pool} as pool: pages = list(pool.map({fetch}, range(200)))\nlen(pages), len(set(pages))").output == "(200, 1)"  # fmt: skip


def test_responses_that_are_kept_do_not_use_up_the_connections(jail, web):
    jail.upload(web.folder / "ca.pem", "ca.pem")  # Each request would take far longer to load the whole bundle.
    kept = f"kept = [requests.get('{web.urls['https']}/table.csv', verify='ca.pem') for _ in range(150)]"
    assert jail(f"{kept}\nsum(kept.pop().ok for _ in range(150))").output == "150"


def test_a_listed_name_may_not_lead_to_an_unlisted_private_address(jail, web):
    with pytest.raises(CodeError, match="not public and is not listed itself"):
        jail(f"urllib.request.urlopen('http://inside.test:{web.unlisted.port}/table.csv')")
    assert web.unlisted.connections == 0


def test_a_refusal_is_logged_without_secrets(jail, web, caplog):
    assert jail(f"requests.get('http://' + os.environ['TOKEN'] + '.test:{web.unlisted.port}').status_code").output == "403"  # fmt: skip
    assert f"{jail.sandbox.id}: The connection to ***.test:{web.unlisted.port} was refused" in caplog.text


def test_there_is_no_way_round_the_proxy(jail, web):
    before = web.plain.connections
    for site in (web.plain, web.unlisted):
        with pytest.raises(CodeError, match=r"ConnectionRefusedError|PermissionError"):
            jail(f"socket.create_connection(('127.0.0.1', {site.port}), 5)")
    assert (web.plain.connections, web.unlisted.connections) == (before, 0)


def test_the_code_reaches_a_server_of_its_own(jail):
    if jail.sandbox.isolation != "bubblewrap":
        pytest.skip("only a network namespace lets the code listen")
    code = """
import http.server, threading
with http.server.HTTPServer(('127.0.0.1', 0), http.server.BaseHTTPRequestHandler) as server:
    threading.Thread(target=server.handle_request).start()
    status = requests.get(f'http://localhost:{server.server_port}').status_code
status"""
    assert jail(code).output == "501"


@pytest.mark.anyio
@pytest.mark.parametrize(("anyio_backend", "kind"), [("asyncio", "landlock"), ("trio", "bubblewrap")])
async def test_closing_ends_the_codes_connections_and_leaves_no_descriptor(anyio_backend, kind):
    require_isolation(kind)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        await anyio.wait_writable(spare := socket.socket(type=socket.SOCK_DGRAM))  # The loop opens what it needs.
        spare.close()
        before = psutil.Process().num_fds()
        async with AsyncBriqExecutor(backend=LocalBackend(network=[f"127.0.0.1:{port}"], isolation=kind)) as executor:  # fmt: skip
            await executor.execute(
                "import http.client, os\n"
                "tunnel = http.client.HTTPConnection(os.environ['https_proxy'].removeprefix('http://'))\n"
                f"tunnel.set_tunnel('127.0.0.1', {port}); tunnel.connect()"
            )
            connection, _ = server.accept()
        with connection:
            await anyio.wait_readable(connection)
            assert connection.recv(1) == b""
        await until(lambda: psutil.Process().num_fds() <= before)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"network": "a.test"}, TypeError, r"a list such as \['example.com'\], not a str"),
        ({"network": None}, TypeError, "True or False"),
        ({"network": [80]}, TypeError, "named by a str"),
        ({"network": ["https://a.test/"]}, ValueError, "no scheme or path"),
        ({"network": ["a.test"], "isolation": "none"}, ValueError, "nothing can hold the code to a list"),
        ({"network": [], "isolation": "none"}, ValueError, "nothing can hold the code to a list"),
        (
            {"network": ["a.test"], "secret_env": {"HTTPS_PROXY": "x"}},
            ValueError,
            "HTTPS_PROXY names our own proxy",
        ),
        ({"install_network": ["a.test"]}, TypeError, "install_network must be True or False"),
    ],
)
def test_what_cannot_be_enforced_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        LocalBackend(**options)


def test_the_list_is_copied_and_an_empty_one_closes_the_network():
    hosts = ["a.test"]
    backend = LocalBackend(network=hosts)
    hosts.append("b.test")
    assert "network=['a.test']" in repr(backend)
    assert "network=False" in repr(LocalBackend(network=[])).split(", ")
