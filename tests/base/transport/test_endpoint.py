import pytest

from flower_base.errors import UserError
from flower_base.transport.endpoint import Endpoint


@pytest.mark.parametrize("address", ["127.0.0.1:80", "localhost:80", "[::1]:80"])
def test_loopback_needs_no_tls(address):
    assert Endpoint(address).read_key_pair() is None
    assert Endpoint(address).read_root_certificate() is None


@pytest.mark.parametrize("address", ["0.0.0.0:80", "[::]:80", "localhost.example:80"])
@pytest.mark.parametrize("read_tls_files", [Endpoint.read_key_pair, Endpoint.read_root_certificate])
def test_non_loopback_address_needs_tls_or_insecure_flag(address, read_tls_files):
    with pytest.raises(UserError, match="--insecure"):
        read_tls_files(Endpoint(address))
    assert read_tls_files(Endpoint(address, insecure=True)) is None


@pytest.mark.parametrize("address", ["8080", ":8080", "localhost:http", "localhost:70000"])
def test_malformed_address_is_rejected(address):
    with pytest.raises(UserError, match="HOST:PORT"):
        Endpoint(address)


def test_mismatched_certificate_and_key_are_rejected(tls):
    with pytest.raises(UserError, match="not a certificate and its key"):
        Endpoint("localhost:80", cert_path=tls.ca, key_path=tls.key).read_key_pair()


def test_ca_file_without_certificate_is_rejected(tls):
    with pytest.raises(UserError, match="holds no certificate"):
        Endpoint("localhost:80", ca_path=tls.key).read_root_certificate()
