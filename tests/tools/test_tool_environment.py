"""A sandboxed tool has the packages that it has on the host, or the difference is reported."""

import importlib
import os
import sys
import warnings
import zipfile
from os import environ

import pytest
from smolagents import tool

from smolagents_briq import BriqBackend, BriqExecutor, SetupError
from support.fake_briq import Cloud


def contents(name, version, module, requires=(), **metadata):
    """The files of a distribution, as they are in a wheel and once it is installed."""
    info = f"{name}-{version}.dist-info"
    requirements = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {
        f"{module.replace('.', '/')}.py": f"VERSION = {version!r}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirements}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **{f"{info}/{file}": text for file, text in metadata.items()},
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}


FROM_A_PATH = {"direct_url.json": '{"url": "file:///builds/private.whl", "archive_info": {}}'}


class Site:
    """A package index for the sandbox, and a folder of packages on the host."""

    def __init__(self, index, folder):
        self.index, self.folder = index, folder

    def publish(self, name, version, module, requires=()):
        with zipfile.ZipFile(self.index / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in contents(name, version, module, requires).items():
                wheel.writestr(path, text)

    def install_on_host(self, *arguments, **options):
        for path, text in contents(*arguments, **options).items():
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_text(text)

    def tool(self, statement):
        """A tool that returns the version of what the statement imports as `found`."""
        name = f"tools_{len(list(self.folder.glob('tools_*')))}_{self.folder.parent.name}"
        source = (
            f"from smolagents import tool\n@tool\ndef version() -> str:\n    'Tells.'\n    {statement}\n"
            "    return found.VERSION\n"
        )
        (self.folder / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return {"version": importlib.import_module(name).version}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return tmp_path_factory.mktemp("index")


@pytest.fixture(scope="module")
def remote(index):
    cloud = Cloud()
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index), "GIVEN": "there"}
    with BriqExecutor(backend=BriqBackend(client=cloud.client(), env=env)) as executor:
        yield executor
    cloud.close()


@pytest.fixture
def site(remote, index, tmp_path, monkeypatch):
    (tmp_path / "target").mkdir()  # as `pip install --target` makes it, so not called site-packages
    monkeypatch.syspath_prepend(tmp_path / "target")
    yield Site(index, tmp_path / "target")
    sys.modules.pop("corporation", None)


def test_it_gets_the_hosts_distribution_and_version(remote, site, caplog):
    caplog.set_level("INFO")
    site.install_on_host("acme_sdk", "3.1", "acme")
    for name, version in [("acme_sdk", "3.1"), ("acme_sdk", "99"), ("acme", "99")]:
        site.publish(name, version, "acme")
    remote.send_tools(site.tool("import acme as found"))
    assert remote("version()").output == "'3.1'"
    assert "acme-sdk==3.1" in remote.installed_packages and "acme-sdk==3.1 for tools" in caplog.text


def test_a_part_of_a_namespace_and_an_optional_import_come_too(remote, site):
    site.install_on_host("corporation_billing", "2", "corporation.billing", INSTALLER="conda", **FROM_A_PATH)
    for version in ("2", "99"):
        site.publish("corporation_billing", version, "corporation.billing")
    statement = "try: from corporation import billing as found\n    except ImportError: return 'without it'"
    remote.send_tools(site.tool(statement))
    assert remote("version()").output == "'2'"


def test_a_private_package_is_never_fetched_by_name(remote, site):
    site.install_on_host("secret", "1", "secret", **FROM_A_PATH)
    site.install_on_host("facade", "1", "facade", ["middle[more]", "absent", "secret; os_name == 'none'", "bad (("])
    site.install_on_host("middle", "1", "middle", ["secret; extra == 'more'", "facade"])
    for name in ("secret", "facade", "middle"):
        site.publish(name, "1", name)
    for module in ("secret", "facade"):
        with pytest.raises(ValueError, match="needs secret, which this process did not get from a package index"):
            remote.send_tools(site.tool(f"import {module} as found"))
    assert remote("import importlib.util; importlib.util.find_spec('secret')").output is None
    remote.install_packages([str(site.index / "secret-1-py3-none-any.whl")])
    remote.send_tools(site.tool("import secret as found"))
    assert remote("version()").output == "'1'"


def test_no_distribution_is_guessed_for_a_submodule_or_a_private_one(remote, site):
    site.install_on_host("inner_sdk", "1", "inner", **FROM_A_PATH)
    for name, module in [("unknown", "unknown.part"), ("inner_sdk", "inner"), ("inner", "inner")]:
        site.publish(name, "1", module)
    with pytest.raises(ValueError, match=r"List the distributions that provide unknown\.part"):
        remote.send_tools(site.tool("import unknown.part as found"))
    with pytest.raises(SetupError, match="inner cannot be imported"):
        remote.install_packages(["inner"])


def test_another_version_is_replaced_unless_it_is_chosen_or_in_use(remote, site):
    names = ["incidental", "chosen", "imported"]
    for name in names:
        site.install_on_host(name, "1", name)
        site.publish(name, "1", name)
        site.publish(name, "2", name)
    site.publish("bundle", "1", "bundle", names)
    remote.install_packages(["bundle", "chosen>=2"])
    remote("import imported")
    remote.send_tools(site.tool("import incidental as found"))
    assert remote("version()").output == "'1'"
    for name in ("chosen", "imported"):
        with pytest.warns(UserWarning, match=f"{name} 1 in this process and 2 in the sandbox.*put {name}==1 in"):
            remote.send_tools(site.tool(f"import {name} as found"))
        assert remote("version()").output == "'2'"


def setting(name):
    return environ.get(name, "default")


@tool
def region() -> list:
    """Reads its settings in several ways."""
    return [os.getenv("REGION", "us"), setting("ZONE"), os.path.expandvars("${BUCKET}/x"), os.getenv("GIVEN"), setting("UNSET")]  # fmt: skip


@tool
def unrelated() -> str:
    """Has a variable's name in it, and does not read the environment."""
    return "REGION"


def test_a_variable_that_only_the_host_has_is_warned_of(remote, monkeypatch):
    with warnings.catch_warnings(action="error"):
        remote.send_tools({"region": region})
        for name in ("REGION", "ZONE", "BUCKET", "GIVEN"):
            monkeypatch.setenv(name, "private-value")
        remote.send_tools({"unrelated": unrelated})
    with pytest.warns(UserWarning, match=r"env or secret_env, or pass host_tools=\['region'\]") as caught:
        remote.send_tools({"region": region})
    assert [str(each.message).split()[7] for each in caught] == ["BUCKET,", "REGION,", "ZONE,"]
    assert "private-value" not in "".join(str(each.message) for each in caught) + remote("region()").output
