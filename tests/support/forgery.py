"""Replies that an honest guest would never send."""

import base64
import json

from support.fake_briq import ExecResult
from support.memory_machine import as_output


def forge(body=b"", **changes):
    """A fault that keeps the true ids, unless it changes them."""

    def fault(call, apply):
        true = json.loads(base64.b64decode(apply().stdout.split()[1]).partition(b"\n")[0])
        header = {"boot": true["boot"], "id": true["id"], "type": "Reply", **changes}
        return ExecResult(as_output(json.dumps(header).encode() + b"\n" + body), "", 0)

    return fault


def mismatched(call, apply):
    """A fault that gives a well-formed reply to an earlier request."""
    apply()
    return ExecResult(as_output(b'{"type": "Reply", "id": 0, "result": "stale"}\n'), "", 0)
