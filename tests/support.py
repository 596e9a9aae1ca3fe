"""Helpers for the tests that start real processes."""

import datetime
import ipaddress
import re
import shlex
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sim.transports.processes import find_free_port

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 400  # A test that waits longer is considered to hang.


def run_command(group, *command, cwd=None, expected_status=0):
    """Run `command` to completion in the environment of `group`, and assert its exit status."""
    try:
        result = subprocess.run(
            list(map(str, command)), env=group.env, cwd=cwd, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        error.add_note(f"Its standard error: {error.stderr}")
        for name, child in group.children.items():
            error.add_note(f"{name}, with exit status {child.poll()}: {group.read_log(name)[-1000:]}")
        raise
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {TIMEOUT_SECONDS} s."
        time.sleep(0.02)


def encode_private_key(key, key_format=serialization.PrivateFormat.PKCS8):
    return key.private_bytes(serialization.Encoding.PEM, key_format, serialization.NoEncryption())


def create_certificates(directory, days_ago=0):
    """Write a CA's certificate, and a loopback server's certificate and key. They are valid for one day."""
    ca_key = ec.generate_private_key(ec.SECP256R1())
    server_key = ec.generate_private_key(ec.SECP256R1())
    issue_time = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days_ago)
    day = datetime.timedelta(days=1)

    def create_name(text):
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    def sign_certificate(subject, subject_key, *extensions):
        builder = x509.CertificateBuilder(
            create_name("ca"), create_name(subject), subject_key.public_key(), x509.random_serial_number()
        )
        builder = builder.not_valid_before(issue_time - day).not_valid_after(issue_time + day)
        for extension in extensions:
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    certificate_signing = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    subject_id = x509.SubjectKeyIdentifier.from_public_key(ca_key.public_key())
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    constraints = x509.BasicConstraints(ca=True, path_length=0)
    paths = SimpleNamespace(ca=directory / "ca.pem", cert=directory / "cert.pem", key=directory / "key.pem")
    paths.ca.write_bytes(sign_certificate("ca", ca_key, constraints, certificate_signing, subject_id))
    paths.cert.write_bytes(sign_certificate("server", server_key, x509.SubjectAlternativeName(hosts), issuer_id))
    paths.key.write_bytes(encode_private_key(server_key))
    return paths


def read_code_blocks(page, language):
    """Return the fenced code blocks of `language` in a `page` of the manual."""
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def override_options(command, *options):
    """Append `options` to `command`, and remove its options of the same names with their values, except `--set`."""
    names = {word for word in options if str(word).startswith("--")} - {"--set"}
    removed = {index + offset for index, word in enumerate(command) if word in names for offset in (0, 1)}
    return [word for index, word in enumerate(command) if index not in removed] + list(options)


@contextmanager
def open_browser_page(width=1280, **options):
    """Yield a page in Chromium, and the list of the URLs that it requests."""
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": width, "height": 800}, **options)
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        yield page, requested_urls


class ServiceClient(httpx.Client):
    """An HTTP client of a prediction service on loopback."""

    def __init__(self, port, scheme="http", **options):
        super().__init__(base_url=f"{scheme}://127.0.0.1:{port}", trust_env=False, timeout=TIMEOUT_SECONDS, **options)

    def get_health(self):
        with suppress(httpx.ConnectError):
            return self.get("/health").json()
        return {}

    def wait_until_ready(self, **expected_health):
        wait_until(lambda: ({"ready": True} | expected_health).items() <= self.get_health().items())

    def post_predict(self, rows, **options):
        return self.post("/predict", json={"rows": rows} | options)

    def predict_rows(self, rows, **options):
        """Return the predicted rows, retrying while the service is unavailable."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (response := self.post_predict(rows, **options)).status_code == 503:
            assert time.monotonic() < deadline, response.text
            time.sleep(0.05)
        assert response.status_code == 200, response.text
        return response.json()["rows"]


def read_tutorial_commands(page):
    """Return the commands of each `sh` block in `page`, with their addresses replaced by free loopback ports."""
    grpc_address = f"127.0.0.1:{find_free_port()}"
    http_port = find_free_port()

    def replace_address(word):
        return grpc_address if word.endswith(":8443") else word.replace(":8000", f":{http_port}")

    blocks = read_code_blocks(page, "sh")
    return [[list(map(replace_address, shlex.split(line))) for line in block.splitlines()] for block in blocks]


def create_service_client(command):
    """Create a client of the service that `command` starts."""
    return ServiceClient(command[command.index("--http") + 1].rpartition(":")[2])
