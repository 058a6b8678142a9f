"""The byte stream between the host and a local guest, and the supervisor at its other end."""

import os
import struct

import anyio
import pytest

from smolagents_briq import AsyncBriqExecutor, BriqExecutor, Limits, SetupError
from smolagents_briq._wire.framing import GREETING
from support.helpers import start_script


def frame(number, data):
    return struct.pack(">QI", number, len(data)) + data


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (f"{GREETING + struct.pack('>QI', 1, 2**31)}", "over the limit"),
        (f"{GREETING} + {frame(1, bytes(100))} * 10**5", "over the limit"),
        (f"{GREETING + bytes(2)}", "hung up"),
        (f"{GREETING + frame(1, b'x') + frame(1, b'')}", "malformed"),
        (f"{GREETING + frame(2, b'x')}", "another request"),
        ("b'Welcome!' * 10**6", "greeting"),
    ],
    ids=["a giant frame", "an endless reply", "half a header", "no message", "a wrong number", "an endless banner"],
)
def test_a_local_supervisor_is_distrusted_too(unisolated, tmp_path, reply, words):
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, time\nos.read(0, 99999); os.write(1, {reply}); os.close(0); os.close(1)\n"
        "time.sleep(60)"  # and it ignores the end of the stream
    )
    limits = Limits(boot_timeout=2, cleanup_timeout=2)
    with pytest.raises(SetupError, match=words):
        BriqExecutor(backend=unisolated(env={"PYTHONPATH": str(tmp_path)}), limits=limits)


def test_text_before_the_guest_starts_is_skipped(unisolated, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome!', flush=True)")
    with BriqExecutor(backend=unisolated(env={"PYTHONPATH": str(tmp_path)})) as executor:
        assert executor("1 + 1").output == "2"


@pytest.mark.anyio
async def test_a_transfer_can_be_given_up_at_any_point(unisolated):
    data = os.urandom(20 * 2**20)
    async with AsyncBriqExecutor(backend=unisolated()) as executor:
        await executor.upload(data, "kept")
        for step, seconds in enumerate([0.002, 0.01, 0.02, 0.04]):
            with anyio.move_on_after(seconds):
                await executor.upload(data, "other")
            with anyio.move_on_after(seconds):
                await executor.download("kept")
            assert (await executor.execute(str(step))).output == str(step)
        assert await executor.download("kept") == data


def test_a_suspended_host_still_gets_its_result():
    script = """
        from smolagents_briq import BriqExecutor, LocalBackend
        from smolagents_briq._core import channel

        with BriqExecutor(backend=LocalBackend(isolation="none"), execution_timeout=1) as executor:
            channel._OVERRUN = channel._SLACK = 0.5
            host = __import__("os").getpid()
            wake = f"sleep 3; kill -CONT {host}"
            print(executor(f"import os, subprocess; subprocess.Popen({wake!r}, shell=True); os.kill({host}, 19); 7").output)
    """
    with start_script(script) as process:
        assert process.communicate() == ("7\n", "")
