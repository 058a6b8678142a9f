"""What a sandbox's image needs, and images that are not like the default one."""

import functools
import os
import re
import shlex
import shutil
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
import smolagents

from smolagents_briq import BriqBackend, BriqExecutor, Limits
from smolagents_briq._backends.briq.backend import DEFAULT_IMAGE, BriqSandbox
from smolagents_briq._backends.protocol import KERNEL_REQUIREMENTS
from support.fake_briq import Cloud, ProcessMachine
from support.helpers import ROOT, installer_variables


def test_the_sandboxs_bounds_are_those_of_the_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(KERNEL_REQUIREMENTS) <= set(project["dependencies"])


def test_the_documented_dockerfile_installs_what_set_up_would():
    (dockerfile,) = re.findall(r"```dockerfile\n(.*?)```", (ROOT / "docs/briq.md").read_text(), re.DOTALL)
    base, install, _ = map(shlex.split, dockerfile.splitlines())
    documented = re.sub(r"\d+$", "0", smolagents.__version__)  # readers are told to put in their own release
    assert base == ["FROM", DEFAULT_IMAGE]
    assert install[4:] == [each.replace(smolagents.__version__, documented) for each in BriqSandbox.requirements]


def test_python3_may_be_a_link_to_a_relocated_build(tmp_path):
    for folder in ("build/bin", "links"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(os.path.realpath(sys.executable), tmp_path / "build/bin/python3")
    (tmp_path / "build/lib").symlink_to(Path(sys.base_prefix, "lib"))
    (tmp_path / "links/python3").symlink_to(tmp_path / "build/bin/python3")
    cloud = Cloud(functools.partial(ProcessMachine, image=f"{tmp_path}/links:/usr/bin:/bin"))
    backend = BriqBackend(client=cloud.client(), env={"PYTHONPATH": sysconfig.get_path("purelib")})
    with BriqExecutor(backend=backend) as executor:
        # The place that it was built for exists here, so a kernel that fell back on it would start too.
        assert executor("import sys; final_answer(sys.base_prefix)").output == str(tmp_path / "build")


@pytest.mark.index
def test_an_images_old_ipykernel_gives_way_to_a_new_one(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "rest.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "ipykernel.py").write_text("raise ImportError('too old')")
    (packages / "ipykernel-6.17.1.dist-info").mkdir()
    (packages / "ipykernel-6.17.1.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: ipykernel\nVersion: 6.17.1\n"
    )
    cloud = Cloud(functools.partial(ProcessMachine, image=f"{tmp_path}/bin:/usr/bin:/bin"))
    backend = BriqBackend(client=cloud.client(), env=installer_variables())
    with BriqExecutor(backend=backend, limits=Limits(install_timeout=200)) as executor:
        assert executor("import ipykernel; ipykernel.version_info >= (6, 29)").output == "True"
