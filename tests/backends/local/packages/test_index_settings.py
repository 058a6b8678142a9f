"""Which of the user's pip settings reach the installer. No installer runs here."""

import netrc
import os

import pytest

from smolagents_briq import SetupError
from smolagents_briq._backends.local.packages.index import hide_credentials, read_settings


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("PIP_", "XDG_CONFIG", "NETRC")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".config/pip").mkdir(parents=True)
    return tmp_path


def test_settings_override_each_other_in_pips_order(home, monkeypatch):
    (home / ".config/pip/pip.conf").write_text(
        "[install]\nretries = 2\ntarget = /elsewhere\n[global]\nretries = 1\ntimeout = 1\nonly_binary = a\npre = 1\nno-binary = a"
    )
    (home / "pip.conf").write_text("[global]\ntimeout = 2\n[download]\npre = 0")
    monkeypatch.setenv("PIP_ONLY_BINARY", "b")
    monkeypatch.setenv("PIP_NO_BINARY", "b")
    variables = read_settings(
        str(home), {"PIP_NO_BINARY": "c", "TOKEN": "x", "HTTPS_PROXY": "the code's"}
    ).variables
    expected = {
        "PIP_RETRIES": "2",
        "PIP_TIMEOUT": "2",
        "PIP_PRE": "1",
        "PIP_ONLY_BINARY": "b",
        "PIP_NO_BINARY": "c",
    }
    assert expected.items() <= variables.items()
    assert not {"PIP_TARGET", "TOKEN"} & variables.keys() and "the code's" not in variables.values()


def test_a_chosen_file_takes_the_place_of_the_users(home):
    (home / ".config/pip/pip.conf").write_text("[global]\nsome-option = 1")
    (home / "chosen").write_text("[global]\nanother = 1")
    variables = read_settings("/nowhere", {"PIP_CONFIG_FILE": str(home / "chosen")}).variables
    assert "PIP_ANOTHER" in variables and "PIP_SOME_OPTION" not in variables


def test_a_broken_file_is_named_and_not_quoted(home):
    (home / "pip.conf").write_text("index-url = https://me:hunter2@a.test")
    with pytest.raises(SetupError, match=r"pip\.conf is not a valid") as caught:
        read_settings(str(home), {})
    assert "hunter2" not in str(caught.value)


def test_the_paths_that_settings_name_are_made_absolute_and_readable(home, monkeypatch):
    monkeypatch.chdir(home)
    for name in ("wheels", "mirror/simple", "mirror/files"):
        (home / name).mkdir(parents=True)
    given = {"PIP_FIND_LINKS": "wheels https://a.test/links", "PIP_INDEX_URL": (home / "mirror/simple").as_uri()}
    settings = read_settings("/nowhere", given)
    assert settings.variables["PIP_FIND_LINKS"] == f"{home}/wheels https://a.test/links"
    ours = {path for path in settings.paths if path.startswith(str(home))}
    assert ours == {f"{home}/wheels", f"{home}/mirror/simple", f"{home}/mirror/files"}


def test_a_change_in_the_constraints_is_a_change_of_settings(home):
    def fingerprint(text):
        (home / "pins.txt").write_text(text)
        return read_settings("/nowhere", {"PIP_CONSTRAINT": str(home / "pins.txt")}).constraints

    assert fingerprint("acme==1") == fingerprint("acme==1") != fingerprint("acme==2")


def test_what_a_file_of_constraints_leads_to_is_readable_too(home, monkeypatch):
    monkeypatch.setenv("WHEELS", "wheels")
    monkeypatch.setenv("UNUSED", "private")
    (home / "pins/wheels").mkdir(parents=True)
    (home / "pins/all.txt").write_text("\ufeff-c ../more.txt  # -r ../hidden ${UNUSED}\r\n--find-links=${WHEELS}\n")
    (home / "more.txt").write_text(
        f"--requirement \\\n 'last one.txt'\nmy-fine @ {home.as_uri()}/a.whl\n-cpins/all.txt"
    )
    for name in ("last one.txt", "a.whl", "hidden"):
        (home / name).touch()
    settings = read_settings("/nowhere", {"PIP_CONSTRAINT": (home / "pins/all.txt").as_uri()})
    ours = {os.path.relpath(path, home) for path in settings.paths if path.startswith(str(home))}
    assert ours == {"pins/all.txt", "pins/wheels", "more.txt", "last one.txt", "a.whl"}
    assert settings.variables["WHEELS"] == "wheels" and "UNUSED" not in settings.variables


def test_only_the_logins_of_the_hosts_that_are_named_are_passed_on(home):
    others = "".join(f"machine {name}.test login {name} password y\n" for name in "bcd")
    (home / ".netrc").write_text(
        f'machine a.test login me password "two \\"words"\n{others}default login any password z'
    )
    (home / "pins.txt").write_text("other @ https://C.test/other.whl")
    given = {"PIP_INDEX_URL": "https://a.test/simple", "PIP_CONSTRAINT": str(home / "pins.txt")}
    (home / "copy").write_text(read_settings("/nowhere", given).netrc(["acme @ git+https://me@d.test:8443/acme"]))
    logins = netrc.netrc(home / "copy").hosts
    assert logins.keys() == {"a.test", "c.test", "d.test", "default"} and logins["a.test"] == (
        "me",
        "",
        'two "words',
    )


def test_credentials_are_hidden_in_the_installers_output():
    assert hide_credentials("at https://me:p@ss@a.test/x@y") == "at https://***@a.test/x@y"
