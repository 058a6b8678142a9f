"""What `preload` means, whether the sandbox is a fork of a template or imports the modules itself."""

import pytest

from smolagents_briq import BriqExecutor, KernelDied, LocalBackend, SetupError
from support.helpers import local_backend, require_isolation


@pytest.mark.parametrize(
    ("preload", "error"),
    [("pandas", TypeError), (True, TypeError), ([pytest], TypeError), (["scikit-learn"], ValueError), ([""], ValueError), (["a b"], ValueError), ([".a"], ValueError)],
)  # fmt: skip
def test_it_is_a_list_of_import_names(preload, error):
    with pytest.raises(error, match=r"preload .* such as"):
        LocalBackend(preload=preload)


def test_the_modules_are_imported_in_each_kernel_and_their_names_are_not_bound(unisolated):
    backend = unisolated(preload=iter(["this", "xml.dom.minidom", "this"]))
    assert "preload=['this', 'xml.dom.minidom']" in repr(backend)
    with BriqExecutor(backend=backend, recover=True) as executor:
        assert "xml.dom.minidom" in executor.describe()
        check = "import sys; {'this', 'xml.dom.minidom'} <= sys.modules.keys(), 'this' in dir()"
        first = executor(check)
        assert (first.output, first.logs) == ("(True, False)", "")
        with pytest.raises(KernelDied):
            executor("import os; os._exit(1)")
        assert executor(check).output == "(True, False)"


def test_under_landlock_they_are_imported_at_the_start_and_one_line_says_why(caplog):
    require_isolation("landlock")
    caplog.set_level("INFO")
    with BriqExecutor(backend=LocalBackend(isolation="landlock", preload=["wave"])) as executor:
        assert executor("import sys; 'wave' in sys.modules").output == "True"
    assert caplog.text.count("only bubblewrap can isolate a fork") == 1


def test_a_module_that_cannot_be_imported_is_named():
    with pytest.raises(SetupError, match=r"json\.absent is in preload.*ModuleNotFoundError"):
        BriqExecutor(backend=local_backend(preload=["json", "json.absent"]))
