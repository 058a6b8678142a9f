"""A request over HTTPS on a kept connection, through a tunnel and with a secret. The server is on loopback."""

import os
import tempfile
from pathlib import Path

import trustme
from measure import goal, in_turns

from smolagents_briq import BriqExecutor, LocalBackend, Secret
from support.web import Site, substituted_resolver

CLIENTS = """
import http.client, os, time, httpx, requests
HEADERS = {"Authorization": "Bearer " + os.environ["TOKEN"]}
session, client, connections = requests.Session(), httpx.Client(), {}

def with_requests(host, path):
    return session.get(f"https://{host}/{path}", headers=HEADERS).content

def with_httpx(host, path):
    return client.get(f"https://{host}/{path}", headers=HEADERS).content

def with_http_client(host, path):
    if host not in connections:
        connections[host] = http.client.HTTPSConnection(os.environ["https_proxy"].removeprefix("http://"))
        connections[host].set_tunnel(host)
    connections[host].request("GET", f"/{path}", headers=HEADERS)
    return connections[host].getresponse().read()

def seconds(fetch, host, path, count):
    started = time.perf_counter()
    for _ in range(count):
        assert fetch(host, path).startswith(b"data")
    return (time.perf_counter() - started) / count
"""


def compare(executor, port, client, path, count):
    def seconds(host):
        return float(executor(f"seconds(with_{client}, '{host}.test:{port}', '{path}', {count})").output)

    contestants = {"Tunnelled": lambda: seconds("other"), "With a secret": lambda: seconds("api")}
    tunnelled, with_secret = in_turns(f"{path} with {client}", contestants, 20, self_timed=True).values()
    return with_secret / tunnelled


def main():
    authority = trustme.CA()
    with (
        substituted_resolver(),
        tempfile.TemporaryDirectory() as folder,
        authority.cert_pem.tempfile() as os.environ["SSL_CERT_FILE"],
        Site(folder, authority.issue_cert("api.test", "other.test")) as site,
    ):
        Path(folder, "1kB").write_bytes(b"data" * 250)
        Path(folder, "10MB").write_bytes(b"data" + os.urandom(10**7))
        backend = LocalBackend(
            isolation="auto",
            network=[f"{host}:{site.port}" for host in ("api.test", "other.test", "127.0.0.1")],
            secret_env={"TOKEN": Secret(os.urandom(24).hex(), hosts=[f"api.test:{site.port}"])},
        )
        with BriqExecutor(backend=backend) as executor:
            executor(CLIENTS)
            for client in ("requests", "httpx", "http_client"):
                goal("with a secret / tunnelled", compare(executor, site.port, client, "1kB", 25), at_most=1.5)
            compare(executor, site.port, "requests", "10MB", 1)


if __name__ == "__main__":
    main()
