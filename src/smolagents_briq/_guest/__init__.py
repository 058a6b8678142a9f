"""What runs in the sandbox, on Python 3.10 and later. It imports only `_wire` from this package."""
