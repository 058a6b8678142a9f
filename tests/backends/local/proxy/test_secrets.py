"""`Secret` as a user meets it, with real clients. Every name leads to the test's own servers on loopback."""

import base64
import hashlib
import json
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest
import trustme

from smolagents_briq import BriqBackend, BriqExecutor, CodeError, CommandBackend, LocalBackend, Secret, SetupError
from smolagents_briq._backends.local.sandbox import LocalSandbox
from support.helpers import PATIENCE, local_backend, require_isolation, wait_until
from support.web import Handler, Site, substituted_resolver

VALUE = "sk-5f1c9a7e3b2d4c6f8a0e1b3d"
LOGIN = "Basic " + base64.b64encode(f"me:{VALUE}".encode()).decode()
needs_programs = pytest.mark.skipif(
    not (shutil.which("curl") and shutil.which("git")), reason="curl or git is missing"
)


class Api(Handler):
    """Asks for the value, except at /echo. Its chat sends a second event only after a request for /next."""

    def do_GET(self):
        given = self.headers["Authorization"]
        if self.path == "/echo":
            self.server.requests.append((self.path, self.headers))
            self.reply(200, json.dumps(given).encode(), Echo=given)
        elif self.path == "/next":
            self.server.may_go_on.set()
            self.reply(200, b"")
        elif given in (f"Bearer {VALUE}", LOGIN):
            super().do_GET()
        else:
            self.reply(401, b"", **{"WWW-Authenticate": 'Basic realm="api"'})

    def do_POST(self):
        self.server.requests.append((self.path, self.headers))
        self.server.body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path != "/chat/completions":
            return self.reply(200, b"")
        self.server.may_go_on = threading.Event()
        self.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        for text in ("you sent ", self.headers["Authorization"]):
            event = b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": text}}]}).encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))
            self.server.may_go_on.wait(PATIENCE)
        self.wfile.write(b"0\r\n\r\n")


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("web"), trustme.CA()
    (folder / "page").write_text("hello")
    with (
        substituted_resolver() as resolver,
        pytest.MonkeyPatch.context() as patch,
        authority.cert_pem.tempfile() as trusted,
        Site(folder, authority.issue_cert("*.ok.test"), Api) as site,
        Site(folder, handler=Api) as plain,
    ):
        patch.setenv("SSL_CERT_FILE", trusted)
        resolver.answers |= {name: [["11.0.0.1"]] * 999 for name in ("api.ok.test", "other.ok.test")}
        resolver.ports |= {443: site.port, 80: plain.port}
        options = {"network": ["*"], "secret_env": {"TOKEN": Secret(f"{VALUE}\n", hosts=["api.ok.test"])}}
        yield SimpleNamespace(folder=folder, site=site, plain=plain, options=options)


@pytest.fixture(scope="module", params=["bubblewrap", "landlock"])
def jail(web, request):
    require_isolation(request.param)
    events, before = [], set(psutil.Process().children(recursive=True))
    with BriqExecutor(
        backend=LocalBackend(isolation=request.param, **web.options), on_event=events.append
    ) as executor:
        executor(
            "import os, ssl, subprocess, urllib.request, httpx, requests\n"
            "TOKEN = os.environ['TOKEN']; BEARER = {'Authorization': f'Bearer {TOKEN}'}; API = 'https://api.ok.test'\n"
            "def run(*command): return subprocess.run(command, text=True, stdout=-1, stderr=-2).stdout"
        )
        processes = set(psutil.Process().children(recursive=True)) - before
        yield SimpleNamespace(
            run=lambda code: executor(code).output, executor=executor, events=events, processes=processes
        )
    assert VALUE not in repr(events)


@pytest.mark.parametrize(
    "fetch",
    [
        "urllib.request.urlopen(urllib.request.Request(API + '/page', headers=BEARER)).read().decode()",
        "requests.get(API + '/page', headers=BEARER).text",
        "requests.get(API + '/page', auth=('me', TOKEN)).text",
        "httpx.get(API + '/page', auth=('me', TOKEN)).text",
        pytest.param(
            "run('curl', '-sS', '--compressed', '-u', f'me:{TOKEN}', API + '/page?é')", marks=needs_programs
        ),
        pytest.param(
            "run('wget', '-qO-', '--user=me', f'--password={TOKEN}', API + '/page')",
            marks=pytest.mark.skipif(not shutil.which("wget"), reason="wget is missing"),
        ),
    ],
)
def test_a_client_uses_the_secret_unchanged(jail, fetch):
    assert jail.run(fetch) == "'hello'"


@needs_programs
def test_git_clones_with_the_secret_as_its_password(jail, web):
    script = (
        "git init -q && echo hi > note && git add note && git -c user.name=a -c user.email=a@a.test commit -qm a"
    )
    (web.folder / "repository").mkdir(exist_ok=True)
    subprocess.run(f"rm -rf .git && {script} && git update-server-info", shell=True, cwd=web.folder / "repository", check=True)  # fmt: skip
    assert jail.run("run('git', 'clone', '-q', f'https://me:{TOKEN}@api.ok.test/repository/.git', 'clone')") == "''"
    assert jail.executor.download("clone/note") == b"hi\n"


def test_openais_client_gets_each_event_as_it_is_sent(jail, web):
    code = """
import openai
text = ''
for event in openai.OpenAI(api_key=TOKEN, base_url=API).chat.completions.create(model='m', messages=[], stream=True):
    text += event.choices[0].delta.content
    requests.get(API + '/next')
text == f'you sent Bearer {TOKEN}'"""
    assert jail.run(code) == "True"
    assert web.site.requests[-1][1]["Authorization"] == f"Bearer {VALUE}"


@pytest.mark.parametrize("how", ["headers=BEARER", "auth=('me', TOKEN)"])
def test_an_echo_shows_the_code_what_it_sent(jail, web, how):
    code = f"r = requests.get(API + '/echo', {how}); r.json() == r.headers['Echo'] == r.request.headers['Authorization']"
    assert jail.run(code) == "True"
    assert web.site.requests[-1][1]["Authorization"] in (f"Bearer {VALUE}", LOGIN)


def test_a_body_a_url_another_host_and_plain_http_get_the_placeholder(jail, web):
    placeholder = jail.run("TOKEN").strip("'")
    jail.run("requests.post(f'{API}/{TOKEN}?{TOKEN}', data=TOKEN * 50_000, headers=BEARER)")
    assert (web.site.requests[-1][0], web.site.body) == (
        f"/{placeholder}?{placeholder}",
        placeholder.encode() * 50_000,
    )
    for site, url in [(web.site, "https://other.ok.test"), (web.plain, "http://api.ok.test")]:
        jail.run(f"requests.get(API + '/redirect/{url}/echo', headers=BEARER | {{'Key': TOKEN}})")
        assert (site.requests[-1][0], site.requests[-1][1]["Key"]) == ("/echo", placeholder)


def test_only_a_secrets_host_is_decrypted(jail):
    code = """
def issuer(host):
    with httpx.stream('GET', f'https://{host}/echo') as response:
        return str(response.extensions['network_stream'].get_extra_info('ssl_object').getpeercert()['issuer'])
'Proxy of sandbox' in issuer('api.ok.test'), 'trustme' in issuer('other.ok.test')"""
    assert jail.run(code) == "(True, True)"


def test_the_event_names_the_secrets_that_went_in(jail):
    jail.run("requests.get(API + '/echo', headers=BEARER); requests.get('https://other.ok.test/echo', headers=BEARER)  # audited")  # fmt: skip
    wait_until(lambda: "audited" in jail.events[-1].details.get("code", ""))
    assert [(event.kind, event.details) for event in jail.events[-3:-1]] == [
        ("connection", {"host": "api.ok.test", "port": 443, "allowed": True, "secrets": ["TOKEN"]}),
        ("connection", {"host": "other.ok.test", "port": 443, "allowed": True, "secrets": []}),
    ]


def test_no_process_of_the_sandbox_has_the_value_or_a_key(jail):
    assert jail.run("'PRIVATE' in open(os.environ['SSL_CERT_FILE']).read()") == "False"
    # Under bubblewrap, only root can read the supervisor's variables.
    seen = [each.as_dict(["cmdline", "environ"]) for each in jail.processes if each.is_running()]
    assert sum(bool(each["environ"]) for each in seen) >= 2 and VALUE not in str(seen)


def test_the_model_is_told_where_the_placeholder_works(jail):
    description = jail.executor.describe()
    assert "TOKEN (works only in headers of HTTPS requests to api.ok.test)" in description
    assert "any public host" in description and VALUE not in description


def test_a_placeholder_works_after_a_restore_and_nothing_of_the_value_goes_in(web, monkeypatch, caplog):
    sent, exchange = [], LocalSandbox.exchange
    monkeypatch.setattr(LocalSandbox, "exchange", lambda self, message, *a, **k: sent.append(bytes(message)) or exchange(self, message, *a, **k))  # fmt: skip
    earlier = {"TOKEN": Secret("an-older-value", hosts=["api.ok.test"])}
    with BriqExecutor(backend=local_backend(network=["api.ok.test"], secret_env=earlier)) as executor:
        executor("import os; headers = {'Authorization': 'Bearer ' + os.environ['TOKEN']}")
        snapshot = executor.snapshot()
    for trace in (b"an-older-value", hashlib.sha256(b"an-older-value").hexdigest().encode()):
        assert trace not in b"".join(sent)
    with BriqExecutor(backend=local_backend(**web.options)) as executor:
        executor.restore(snapshot)
        executor("from urllib.request import Request, urlopen")
        assert executor("urlopen(Request('https://api.ok.test/page', headers=headers)).read()").output == "b'hello'"
        with pytest.raises(CodeError, match="was refused"):
            executor(f"urlopen('http://{VALUE}.test')")  # as if the value had reached the code some other way
    assert "***.test" in caplog.text and VALUE not in caplog.text


def test_each_sandbox_with_preload_has_an_authority_of_its_own(web):
    backend, bundles = local_backend(preload=["urllib.request"], **web.options), set()
    for _ in range(2):
        with BriqExecutor(backend=backend) as executor:
            executor("import os; from urllib.request import Request, urlopen")
            request = (
                "Request('https://api.ok.test/page', headers={'Authorization': 'Bearer ' + os.environ['TOKEN']})"
            )
            assert executor(f"urlopen({request}).read()").output == "b'hello'"
            bundles.add(executor("open(os.environ['SSL_CERT_FILE']).read(300)").output)
    assert len(bundles) == 2


SECRET = Secret(VALUE, hosts=["api.test"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (LocalBackend, r"such as network=\['api.test'\]"),
        (lambda **options: LocalBackend(network=True, **options), "only the proxy"),
        (lambda **options: LocalBackend(isolation="none", **options), "isolated sandbox"),
        (lambda **options: LocalBackend(isolation="none", network=["api.test"], **options), "Choose an isolation"),
        (lambda **options: LocalBackend(network=["*"], env=options["secret_env"]), "only in the secret_env"),
        (lambda **options: LocalBackend(network=["*"], env={"TOKEN": ""}, **options), "both env and secret_env"),
        (BriqBackend, "of a LocalBackend"),
        (lambda **options: CommandBackend(["env"], **options), "of a LocalBackend"),
    ],
)
def test_a_secret_is_refused_where_it_cannot_be_kept_from_the_code(make, words):
    with pytest.raises(ValueError, match=words) as caught:
        make(secret_env={"TOKEN": SECRET})
    assert VALUE not in str(caught.value)


@pytest.mark.parametrize(
    ("host", "allowing", "not_allowing"),
    [
        ("api.test", ["API.test.", "api.test:443", "*.test", "*", "*:443"], ["api.test:80", "*.api.test", "*:80"]),
        ("api.test:8443", ["api.test:8443", "*"], ["api.test"]),
        ("*.api.test", ["*.api.test", "*.test", "*"], ["api.test", "a.api.test", "*.a.api.test"]),
        ("10.0.0.5", ["10.0.0.5"], ["*"]),
    ],
)
def test_a_secrets_hosts_must_be_allowed(host, allowing, not_allowing):
    secret_env = {"TOKEN": Secret(VALUE, hosts=[host])}
    for entry in allowing:
        assert VALUE not in repr([LocalBackend(network=[entry], secret_env=secret_env), secret_env])
    for entry in not_allowing:
        with pytest.raises(ValueError, match="which network does not allow"):
            LocalBackend(network=[entry], secret_env=secret_env)


@pytest.mark.parametrize(
    ("value", "hosts", "error", "words"),
    [
        (None, ["a.test"], TypeError, "must be a str, not a NoneType"),
        (" ", ["a.test"], ValueError, "not empty"),
        (f"{VALUE}\r\nHost: b.test", ["a.test"], ValueError, "one line"),
        (VALUE, "a.test", TypeError, "must be a list"),
        (VALUE, [], ValueError, "needs the hosts"),
        (VALUE, ["*"], ValueError, "to anyone"),
        (VALUE, [f"https://{VALUE}@a.test/v1"], ValueError, "hosts cannot take 'a.test/v1'"),
    ],
    ids=range(7),
)
def test_a_bad_secret_is_refused_without_its_value(value, hosts, error, words):
    with pytest.raises(error, match=words) as caught:
        Secret(value, hosts=hosts)
    assert VALUE not in str(caught.value)


def test_without_cryptography_the_error_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "smolagents_briq._backends.local.proxy.authority", raising=False)
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(SetupError, match=r"smolagents-briq\[secrets\]"), BriqExecutor(backend=local_backend(network=["*"], secret_env={"TOKEN": SECRET})) as executor:  # fmt: skip
        executor("1")
