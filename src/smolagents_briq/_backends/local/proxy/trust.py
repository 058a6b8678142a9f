"""The certificate authorities that a sandbox trusts, where the system's own are not enough."""

from __future__ import annotations

import os
import re
import ssl
from contextlib import suppress
from pathlib import Path

import certifi

_HOST_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def host_has_own_authorities() -> bool:
    return any(map(os.environ.get, _HOST_VARIABLES))


def bundle(own: bytes) -> str:
    """The sandbox's own authority, and all that the host's clients trust. Blocks.

    Only certificates are copied, since a file of them may also hold a private key.
    """
    named = [path for name in _HOST_VARIABLES for path in os.environ.get(name, "").split(os.pathsep)]
    defaults = ssl.get_default_verify_paths()
    certificates = _CERTIFICATE.findall(own)
    for path in dict.fromkeys([*named, defaults.openssl_cafile, defaults.openssl_capath, certifi.where()]):
        # In a folder, OpenSSL reads only the files that are named after a hash.
        for file in Path(path).glob("*.[0-9]") if os.path.isdir(path) else [Path(path)]:
            with suppress(OSError):  # As for OpenSSL, one that is missing adds nothing.
                certificates += _CERTIFICATE.findall(file.read_bytes())
    return b"".join(certificate + b"\n" for certificate in dict.fromkeys(certificates)).decode()
