"""`flower-onoc evaluate` and `flower-onoc serve`, with real processes and a browser."""

import base64
import json
import shutil
import ssl

import pytest

from flower_base.errors import UserError
from flower_base.serving.http_server import HttpServer
from flower_base.transport.endpoint import Endpoint
from sim.transports.processes import find_free_port
from tests.onoc.cli.support import create_blob_table, fit_table, save_images
from tests.onoc.federation import load_digit_images
from tests.support import (
    ServiceClient,
    create_service_client,
    open_browser_page,
    override_options,
    read_tutorial_commands,
    run_command,
)

TOKEN = "0123456789abcdef"
TABLE = create_blob_table("x", "y")
ROWS = TABLE.drop(columns="kind").to_dict("records")
JSON_HEADERS = {"content-type": "application/json"}


def test_hospitals_tutorial_evaluates_serves_and_updates_models(group, tls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (tls.ca, tls.cert, tls.key):
        shutil.copy(path, tmp_path)
    for digit, disease in enumerate(["pneumonia", "gout", "fibrosis"]):
        save_images(tmp_path / "scans" / disease, load_digit_images(digit, slice(0, 120, 4)))
        save_images(tmp_path / "known-scans" / disease, load_digit_images(digit, slice(1, 120, 12)))
    _, (north,), _, (evaluate, serve), (add_class, _, remove_class), *_ = read_tutorial_commands("docs/hospitals.md")
    south = override_options(north, "--name", "south", "--store", "south-store", "--data", "scans/gout")
    group.start("north", *north, "--data", "scans/pneumonia")
    south_process = group.start("south", *south)

    evaluation = json.loads(run_command(group, *evaluate, "--json").stdout)
    assert evaluation["recall"] == {"(none of these)": 0, "gout": 1, "pneumonia": 1}
    assert [ablation.get("gain") for ablation in evaluation["comparison"]] == [None, *[pytest.approx(-1 / 3)] * 2]
    assert "south alone" in (tmp_path / "report.html").read_text()

    # The service picks up a class that a node adds.
    group.start("service", *serve, "--deadline", 2)
    client = create_service_client(serve)
    client.wait_until_ready()
    scan = (tmp_path / "known-scans" / "fibrosis" / "0.png").read_bytes()
    rows = [{"image": base64.b64encode(scan).decode()}]
    assert "error_fibrosis" not in client.predict_rows(rows)[0]
    run_command(group, *add_class)
    (result,) = client.predict_rows(rows, explain=True)
    assert result["id"] == 1
    assert result["prediction"] == "fibrosis"
    assert result["from_north"] > 0

    # The service is unavailable while a node is down.
    south_process.kill()
    south_process.wait()
    response = client.post_predict(rows)
    assert response.status_code == 503
    assert response.json()["detail"] == "Waiting for south to join."
    assert client.get("/health").status_code == 503

    # It recovers when the node returns, without the class that was removed in the meantime.
    run_command(group, *remove_class)
    group.start("south", *south)
    assert "error_fibrosis" not in client.predict_rows(rows)[0]


def start_table_service(group, directory, *options):
    """Start a service with one node that has fitted `TABLE`, and return its HTTP port."""
    TABLE.to_csv(directory / "rows.csv", index=False)
    fit_table(directory / "rows.csv", directory / "store")
    address = f"127.0.0.1:{find_free_port()}"
    port = find_free_port()
    group.start("a", "flower-onoc", "node", "--name", "a", "--store", directory / "store", "--server", address)
    transport = "--listen", address, "--nodes", 1, "--http", f"127.0.0.1:{port}"
    group.start("service", "flower-onoc", "serve", *transport, "--open-probes", *options)
    return port


def test_table_service(group, tmp_path, subtests):
    """The scenarios are subtests so that they share one service, even when tests run in parallel."""
    client = ServiceClient(start_table_service(group, tmp_path))
    client.wait_until_ready()
    with subtests.test("predicts rows, and ignores an extra column"):
        results = client.predict_rows(TABLE.to_dict("records"))
        assert [result["prediction"] for result in results] == TABLE["kind"].tolist()

    oversized_body = b" " * (2**24 + 1)
    for expected_status, expected_text, request in [
        (422, "rows: List should have at least 1", {"json": {"rows": []}}),
        (422, "at most 10000", {"json": {"rows": ROWS[:1] * 10_001}}),
        (422, "Row 1 lacks 'b', 'c', 'd'", {"json": {"rows": [{"a": 1}]}}),
        (422, "infinite or huge", {"json": {"rows": [ROWS[0] | {"a": 1e200}]}}),
        (422, "most values are missing", {"json": {"rows": [row | {"a": None} for row in ROWS]}}),
        (422, "JSON decode error", {"content": b"{", "headers": JSON_HEADERS}),
        (422, "as application/json", {"content": json.dumps({"rows": ROWS})}),
        (413, "16 MiB", {"content": oversized_body, "headers": JSON_HEADERS}),
        (413, "16 MiB", {"content": iter([oversized_body]), "headers": JSON_HEADERS}),
        (400, "host", {"json": {"rows": ROWS}, "headers": {"host": "rebound.invalid"}}),
    ]:
        with subtests.test(f"refuses an invalid request with {expected_text!r}"):
            response = client.post("/predict", **request)
            assert response.status_code == expected_status, response.text
            assert expected_text in response.text

    with subtests.test("serves its documentation page without external requests"), open_browser_page() as (page, urls):
        page.goto(f"{client.base_url}/docs")
        page.get_by_text("/predict").click()
        page.get_by_role("button", name="Try it out").click()
        page.locator("textarea").fill(json.dumps({"rows": ROWS[-1:]}))
        page.get_by_role("button", name="Execute").click()
        assert '"prediction": "y"' in page.locator(".live-responses-table").inner_text()
        assert all(url.startswith(str(client.base_url)) for url in urls)


def test_https_service_requires_token_and_limits_rate(group, tls, tmp_path):
    (tmp_path / "token").write_text(TOKEN + "\r\n")
    options = "--http-cert", tls.cert, "--http-key", tls.key, "--token-file", tmp_path / "token", "--max-rate", 0.001
    port = start_table_service(group, tmp_path, *options)
    ssl_context = ssl.create_default_context(cafile=tls.ca)
    anonymous = ServiceClient(port, "https", verify=ssl_context)
    wrong_token = ServiceClient(port, "https", verify=ssl_context, headers={"Authorization": f"Bearer {TOKEN[::-1]}"})
    authorized = ServiceClient(port, "https", verify=ssl_context, headers={"Authorization": f"Bearer {TOKEN}"})

    authorized.wait_until_ready(nodes=["a"])
    assert anonymous.get_health() == {"ready": True}
    assert anonymous.post_predict(ROWS).status_code == 401
    assert wrong_token.post_predict(ROWS).status_code == 401
    assert authorized.post_predict(ROWS).status_code == 200
    assert authorized.post_predict(ROWS).status_code == 429


@pytest.mark.parametrize(
    ("use_https", "token", "message"),
    [(False, TOKEN, "not on loopback"), (True, None, "not on loopback"), (True, "short", "16 or")],
)
def test_non_loopback_address_requires_https_and_long_token(use_https, token, message, tls, tmp_path):
    (tmp_path / "token").write_text(token or "")
    token_file = tmp_path / "token" if token else None
    endpoint = Endpoint("0.0.0.0:8000", None, tls.cert, tls.key) if use_https else Endpoint("0.0.0.0:8000")
    with pytest.raises(UserError, match=message):
        HttpServer(endpoint, token_file, 1, 2)
