"""The packages are visible however they are laid out, and nothing around them is."""

import json
import os
import shutil
import site
import subprocess
import sys

import pytest

from smolagents_briq import BriqExecutor, CodeError, LocalBackend, SetupError
from support.helpers import ROOT


def can_read(executor, path):
    return executor(f"import os; os.system('cat {path} > /dev/null 2>&1') == 0").output == "True"


def install(folder, name, text):
    """Lay a package out as an installer does."""
    (folder / f"{name}-1.dist-info").mkdir(parents=True)
    (folder / f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (folder / f"{name}-1.dist-info/RECORD").write_text(
        f"{name}.py,,\n{name}-1.dist-info/RECORD,,\n../../bin/{name},,\n"
    )
    (folder / f"{name}.py").write_text(f"TEXT = {text!r}")


@pytest.mark.parametrize("isolation", ["bubblewrap", "landlock", "none"], indirect=True)
def test_packages_on_the_hosts_import_path_are_there(isolation, tmp_path, monkeypatch):
    target, project, linked, store = (tmp_path / name for name in ("target", "project", "site-packages", "store"))
    install(target, "shadowed", "second")
    install(target, "in_target", "target")
    install(project, "shadowed", "first")
    install(store, "in_store", "store")
    shutil.copytree(store, linked, copy_function=os.symlink)
    (project / "private.py").write_text("")
    for folder in (linked, target, project):
        monkeypatch.syspath_prepend(folder)
    with BriqExecutor(["in_target", "shadowed"], backend=LocalBackend(isolation=isolation)) as executor:
        code = "import shadowed, in_target, in_store; print(shadowed.TEXT, in_target.TEXT, in_store.TEXT)"
        assert executor(code).logs == "first target store\n"
        assert (
            executor(f"import subprocess; subprocess.run(['python', '-c', {code!r}])").logs
            == "first target store\n"
        )
        assert can_read(executor, project / "private.py") == (isolation == "none")


def test_a_host_with_all_its_packages_on_pythonpath_starts(isolation, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    script = f"""if True:
        from smolagents_briq import BriqExecutor, LocalBackend
        with BriqExecutor(backend=LocalBackend(isolation={isolation!r})) as executor:
            print(executor("import yaml; 1 + 1").output)
    """
    variables = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), *site.getsitepackages()]),
    }
    python = tmp_path / "bare/../bare/bin/python"
    result = subprocess.run([python, "-c", script], env=variables, capture_output=True, text=True)
    assert result.stdout == "2\n", result.stderr


def test_an_editable_install_is_refused_with_the_remedy(isolation, tmp_path, monkeypatch):
    site_packages, source = tmp_path / "project/.venv/site-packages", tmp_path / "project"
    install(site_packages, "myapp", "")
    (site_packages / "myapp.py").rename(source / "myapp.py")
    (site_packages / "myapp.pth").write_text(f"{source}\n")
    origin = {"url": source.as_uri(), "dir_info": {"editable": True}}
    (site_packages / "myapp-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(site_packages)
    with pytest.raises(SetupError, match=f"myapp is an editable install of {source}.*without -e"):
        BriqExecutor(["myapp"], backend=LocalBackend(isolation=isolation))


def test_the_callers_folder_home_and_environment_are_out_of_sight(isolation, tmp_path, monkeypatch):
    project, home, source = (tmp_path / name for name in ("project", "home", "editable"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project], check=True)  # in the project's root
    (packages,) = project.glob("lib/*/site-packages")
    (packages / "editable.pth").write_text(f"{source}\n")
    secrets = [project / ".env", home / "key", source / "private.py"]
    for path in secrets:
        path.parent.mkdir(exist_ok=True)
        path.write_text("secret")
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HOST_ONLY", "secret")
    # For its kernel, this interpreter borrows the tests' packages.
    (packages / "borrowed.pth").write_text(
        f"import site; site.PREFIXES.append({sys.prefix!r}); site.addsitedir({site.getsitepackages()[0]!r})"
    )
    with BriqExecutor(backend=LocalBackend(python=project / "bin/python", isolation=isolation)) as executor:
        paths = [*map(str, secrets), str(ROOT / "pyproject.toml"), str(packages / "editable.pth")]
        assert [can_read(executor, path) for path in paths] == [False] * 4 + [True]
        if isolation == "bubblewrap":
            assert executor(f"import os; [os.path.exists(p) for p in {paths}]").output == str([False] * 4 + [True])
        with pytest.raises(CodeError, match=r"Read-only file system|Permission denied"):
            executor(f"open({str(packages / 'new.py')!r}, 'x')")
        assert "secret" not in executor("import os; dict(os.environ), open('/proc/self/environ').read()").output


def test_an_interpreter_that_is_too_old_is_explained(tmp_path):
    paths = dict.fromkeys(["executable", "prefix", "base_prefix", "user_site"], "")
    python = tmp_path / "python3.9"
    python.write_text(f"#!/bin/sh\necho '{json.dumps({'version': [3, 9], 'sites': [], **paths})}'\n")
    python.chmod(0o755)
    with pytest.raises(SetupError, match=r"older than Python 3\.10"):
        BriqExecutor(backend=LocalBackend(python=python))
