"""A network address with its TLS files. Without TLS, only loopback is allowed unless the user opts out."""

import ipaddress
import ssl
from dataclasses import dataclass
from pathlib import Path

from flower_base.errors import UserError


def is_loopback_host(host: str) -> bool:
    """Return whether `host`, a name or an IP address without brackets, is this machine's loopback interface."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Endpoint:
    """`address` is HOST:PORT. For TLS, a client needs `ca_path`, and a server `cert_path` and `key_path`."""

    address: str
    ca_path: Path | None = None
    cert_path: Path | None = None
    key_path: Path | None = None
    insecure: bool = False  # Whether to allow unencrypted traffic beyond loopback.

    def __post_init__(self) -> None:
        host, _, port = self.address.rpartition(":")
        is_ambiguous = host.count(":") > 1 and not host.startswith("[")  # gRPC would ignore the port.
        if not (host and port.isdecimal() and 0 < int(port) < 2**16) or is_ambiguous:
            raise UserError(f"{self.address!r} is not HOST:PORT, such as 127.0.0.1:8080 or [::1]:8080.")

    @property
    def host(self) -> str:
        """The host as it is written in `address`, with the brackets of an IPv6 address."""
        return self.address.rpartition(":")[0]

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])

    @property
    def is_loopback(self) -> bool:
        """Whether traffic to this address stays on the machine."""
        return is_loopback_host(self.host.strip("[]"))

    def read_key_pair(self) -> tuple[bytes, bytes] | None:
        """Return the server's certificate and its private key, or None without TLS."""
        if not (self.ca_path or self.cert_path or self.key_path):
            self._check_plaintext_allowed("--tls-cert and --tls-key")
            return None
        if not (self.cert_path and self.key_path):
            raise UserError("A server needs both --tls-cert and --tls-key.")
        key_pair = self.cert_path.read_bytes(), self.key_path.read_bytes()
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.cert_path, self.key_path, password="")
        except ssl.SSLError:
            raise UserError(
                f"{self.cert_path} and {self.key_path} are not a certificate and its key. "
                "Pass PEM files, and a key without a password."
            ) from None
        return key_pair

    def read_root_certificate(self) -> bytes | None:
        """Return the CA certificate with which a client verifies the server, or None without TLS."""
        if not self.ca_path:
            self._check_plaintext_allowed("--tls-ca")
            return None
        certificate = self.ca_path.read_bytes()
        try:
            ssl.create_default_context(cafile=self.ca_path)
        except ssl.SSLError:
            raise UserError(f"{self.ca_path} holds no certificate. Pass the CA's PEM file.") from None
        return certificate

    def _check_plaintext_allowed(self, tls_flags: str) -> None:
        if not (self.is_loopback or self.insecure):
            raise UserError(
                f"{self.address} is not on loopback, so traffic would cross the network unencrypted. "
                f"Pass {tls_flags}, or --insecure."
            )
