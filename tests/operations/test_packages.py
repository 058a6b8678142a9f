import functools
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas as pd
import pytest

from smolagents_briq import BriqBackend, BriqExecutor, KernelDied, Lifecycle, Limits, SetupError
from smolagents_briq._operations.packages import check_specs, needs_of
from support.fake_briq import COVERAGE, Cloud, ProcessMachine
from support.helpers import agent_for, installer_variables, local_backend
from support.tools import Host, Scale
from support.wheels import make_project, make_wheel

OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "wheels"}


@pytest.fixture
def empty_python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "image"], check=True)
    (packages,) = tmp_path.glob("image/lib/*/site-packages")
    for pattern in ("pip", "pip-*", *["*coverage*"] * bool(COVERAGE)):  # The cold set-up is measured too.
        for path in Path(sysconfig.get_path("purelib")).glob(pattern):
            (packages / path.name).symlink_to(path)
    return tmp_path / "image" / "bin"


def cloud_with(image):
    return Cloud(functools.partial(ProcessMachine, image=f"{image}:/usr/bin:/bin"))


def test_what_is_present_needs_no_installer(make_backend):
    broken = {"PIP_REQUIREMENT": "/nowhere"}  # any run of pip would fail
    imports = ["json", "os.path", "*", "numpy.*", "yaml", "PIL.Image", "numpy>=1.20", "jupyter-client"]
    imports += ["opentelemetry.sdk.trace", "opentelemetry.*", "requests.packages.urllib3"]  # The last has no file.
    with BriqExecutor(imports, backend=make_backend(env=broken)) as executor:
        assert executor.installed_packages == imports[3:]
        assert executor.install_packages(["re"]) == []
        for doubtful in ("numpy>=999", "jupyter-client[test]"):
            with pytest.raises(SetupError, match="/nowhere"):
                executor.install_packages([doubtful])
        for unknown in ("absent.sub", "opentelemetry.absent", "yaml.absent"):
            with pytest.raises(SetupError, match=f"{unknown} cannot be imported.*List the distribution"):
                executor.install_packages([unknown])


def test_an_import_name_installs_its_distribution_privately(make_backend, tmp_path):
    with BriqExecutor(backend=make_backend(env=OFFLINE), recover=True) as executor:
        for wheel in (
            make_wheel(tmp_path, "python_pptx", "pptx", files={"hook.pth": "import sys; sys.hooked = True"}),
            make_wheel(tmp_path, "iniconfig", "iniconfig", "99"),
            make_wheel(tmp_path, "corp_billing", "corp/billing"),
        ):
            executor.upload(wheel, f"wheels/{wheel.name}")
        executor.upload(make_project(tmp_path / "project", files={"mine.py": "TEXT = 'old'"}), "project")
        executor("try: import pptx\nexcept ImportError: pass")
        specs = ["pptx", "iniconfig>=99", "corp.billing", "corp-billing", "-e project"]
        executor.install_packages(specs)
        assert executor.installed_packages == specs
        executor.upload(b"TEXT = 'edited'", "project/mine.py")
        assert executor("import corp.billing, mine, sys; mine.TEXT, sys.hooked").output == "('edited', True)"
        with pytest.raises(KernelDied):
            executor("import pptx, os; os._exit(1)")
        assert executor("import pptx, iniconfig; pptx.VERSION, iniconfig.VERSION").output == "('1.0', '99')"
    assert importlib.util.find_spec("pptx") is None
    assert importlib.metadata.version("iniconfig") != "99"


@pytest.mark.parametrize(
    ("spec", "words"),
    [("./no-such-dir", "no-such-dir"), ("numpy.tar.gz", "numpy.tar.gz"), ("x; touch y", "Invalid requirement")],
)
def test_a_failure_has_the_installers_words(executor, spec, words):
    with pytest.raises(SetupError, match=f"{words}|InvalidMarker"):
        executor.install_packages([spec])
    assert "y" not in executor.list_files() and executor.installed_packages == []


def test_no_installer_imports_from_the_working_folder(tmp_path):
    for name in ("pip", "base64", "runpy", "optparse", "pkgutil"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name}.py was imported')")
    make_wheel(tmp_path, "acme", "acme")
    backend = local_backend(workdir=tmp_path, env={"PIP_FIND_LINKS": ".", "PYTHONPATH": "."})
    with BriqExecutor(["acme", "requests.packages.urllib3"], backend=backend) as executor:
        assert executor("import acme, os; os.system('env -u PYTHONPATH pip --version')").output == "0"


def test_a_failure_at_set_up_destroys_the_sandbox_and_hides_secrets(cloud):
    backend = BriqBackend(client=cloud.client(), secret_env={"PIP_REQUIREMENT": "/secret-place"})
    with pytest.raises(SetupError, match=r"(?s)Installing packages failed.*No such file.*\*\*\*"):
        BriqExecutor(["not-present-anywhere"], backend=backend)
    assert cloud.count("destroy") == 1 and not cloud.machines


def test_an_offline_sandbox_says_why_it_cannot_install():
    with pytest.raises(SetupError, match=r"network=True"):
        BriqExecutor(["not-present-anywhere"], backend=local_backend())


def test_an_install_has_a_deadline(make_backend):
    with BriqExecutor(
        backend=make_backend(env={"PIP_REQUIREMENT": "fifo"}), limits=Limits(install_timeout=0.5)
    ) as executor:
        executor("import os; os.mkfifo('fifo')")  # which pip waits on for ever
        with pytest.raises(SetupError, match=r"did not finish in 0.5 s.*install_timeout"):
            executor.install_packages(["not-present-anywhere"])
        assert executor("1").output == "1"


@pytest.mark.index
@pytest.mark.filterwarnings("ignore:host_tools names")
def test_a_cold_image_gets_all_that_it_needs(empty_python):
    cloud = cloud_with(empty_python)
    backend = BriqBackend(client=cloud.client(), env=installer_variables())
    with BriqExecutor(backend=backend, host_tools=["host"], limits=Limits(install_timeout=200)) as executor:
        agent = agent_for(executor, "import numpy", "final_answer(scale(int(host().sum())))", tools=[Scale(), Host(lambda x: pd.Series([1, 2]))])  # fmt: skip
        assert agent.run("Use a tool, and a table for which pandas must be installed.") == 3
        installer = "import importlib.metadata as m; m.distribution('ipykernel').read_text('INSTALLER').strip()"
        assert executor(installer).output == "'uv'"
    assert subprocess.run([empty_python / "python", "-c", "import ipykernel"], capture_output=True).returncode


@pytest.mark.parametrize("setting", ["no-index = true", "index-url = file:///nowhere"])
def test_an_images_pip_configuration_is_respected(empty_python, setting):
    (empty_python.parent / "pip.conf").write_text(f"[global]\n{setting}\n")
    cloud = cloud_with(empty_python)
    with pytest.raises(SetupError, match="No matching distribution found for smolagents"):
        BriqExecutor(client=cloud.client())
    assert not cloud.machines


@pytest.mark.index
def test_the_guest_runs_on_python_3_10(tmp_path):
    candidates = [
        shutil.which("python3.10"),
        *sorted(__import__("glob").glob(sys.base_prefix + "/../3.10*/bin/python3")),
    ]
    working = [
        each for each in candidates if each and not subprocess.run([each, "-V"], capture_output=True).returncode
    ]
    if not working:
        pytest.skip("there is no Python 3.10 here")
    backend = local_backend(python=working[-1], network=True, env=installer_variables())
    with BriqExecutor(backend=backend, limits=Limits(install_timeout=200)) as executor:
        executor.upload(b"raise SystemExit(1)", "pip.py")  # This Python has no PYTHONSAFEPATH.
        executor.upload(wheel := make_wheel(tmp_path, "acme", "acme"), wheel.name)
        executor.install_packages([wheel.name])
        executor.send_variables({"given": {1: b"x"}})
        assert executor("import sys; final_answer((sys.version_info[:2], given))").output == ((3, 10), {1: b"x"})
    assert executor.lifecycle is Lifecycle.DESTROYED


@pytest.mark.parametrize(
    ("spec", "requirement"),
    [
        *((name, name) for name in ("pdfminer.six", "web.py", "absent")),
        ("oslo.config", "oslo-config"),
        ("absent.*", "absent"),
        ("scipy.stats", "scipy"),
        ("azure.identity.aio", "azure-identity"),
        ("google.oauth2", "google-auth"),
        ("opentelemetry.exporter.otlp.proto.http", "opentelemetry-exporter-otlp"),
        ("opentelemetry.context", "opentelemetry-api"),  # as the host's own metadata says
        *((name, "") for name in ("absent.sub", "azure.absent.aio", "google.*", "opentelemetry.absent", "__main__.x")),
        ("-e acme[test]", "./acme[test]"),
        ("--editable=../acme", "../acme"),
        ("-e git+https://a.test/acme", "git+https://a.test/acme"),
    ],
)  # fmt: skip
def test_no_name_is_made_up_for_an_index(spec, requirement):
    assert needs_of(check_specs([spec]))[0][1] == requirement
