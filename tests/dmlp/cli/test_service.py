"""`flower-dmlp serve` in real processes, under load, while its nodes fail and return."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import numpy as np
import pandas as pd
import pytest

from flower_base.storage.store import Store
from sim.transports.processes import find_free_port, open_process_group
from tests.dmlp.inference.customer_federation import MODES, NAMES, CustomerFederation
from tests.support import ServiceClient, run_command, wait_until

CLIENT_COUNT = 4
SIGTERM_STATUS = 143


class Deployment:
    """The bank's service and its two nodes. The stores hold an earlier model and the current one."""

    def __init__(self, mode, group, directory):
        self.group = group
        self.directory = directory
        self.federation = CustomerFederation(mode, directory=directory, allow_missing=True)
        self.earlier_model_id = self.federation.training.model_id
        training = self.federation.train_model(overwrite=True, max_rounds=1)
        self.model_id = training.model_id
        self.rows = self.federation.get_new_customers("bank").reset_index().to_dict("records")
        offline = self.federation.predict_rows(training, allow_missing=True).frame().set_index("id")
        self.offline_prediction = offline.loc[[row["id"] for row in self.rows]]
        self.address = f"127.0.0.1:{find_free_port()}"
        self.http_port = find_free_port()
        self.client = ServiceClient(self.http_port)
        self.processes = {}
        for name in NAMES:
            self.federation.get_new_customers(name).to_csv(directory / f"{name}.csv")
            self.start_process(name)

    def start_process(self, name):
        options = "--name", name, "--id", "id", "--store", self.directory / name, "--allow-missing"
        if name == "bank":
            command = "serve", "--listen", self.address, "--http", f"127.0.0.1:{self.http_port}", "--deadline", 2
        else:
            command = "node", "--server", self.address, "--predict-data", self.directory / f"{name}.csv"
        self.processes[name] = self.group.start(name, "flower-dmlp", *command, *options)

    def wait_for_all_nodes(self):
        self.client.wait_until_ready(missing=[])

    def use_model(self, model_id):
        run_command(self.group, "flower-dmlp", "use", "--store", self.directory / "bank", "--model", model_id)
        self.client.wait_until_ready(model_id=model_id)


@pytest.fixture(scope="module", params=MODES)
def running_deployment(request, tmp_path_factory):
    """One deployment for all tests of a mode, which restore what they change. It must end cleanly on SIGTERM."""
    with open_process_group() as group:
        deployment = Deployment(request.param, group, tmp_path_factory.mktemp("service"))
        yield deployment
        deployment.processes["bank"].terminate()
        assert deployment.processes["bank"].wait() == SIGTERM_STATUS
        assert "Traceback" not in group.read_log("bank")


@pytest.fixture
def deployment(running_deployment):
    running_deployment.wait_for_all_nodes()
    return running_deployment


def get_probabilities(rows):
    return [row["p_1"] for row in rows]


def is_invalid_request(index):
    return index % 7 == 0


@contextmanager
def generate_load(deployment):
    """Send requests from several threads, and yield the growing list of (row index, response)."""
    stop_event = Event()
    responses = []

    def send_requests(index):
        with ServiceClient(deployment.http_port) as client:
            while not stop_event.is_set():
                index = index % 50 + 101
                row = deployment.rows[index]
                variant = row | {"a": "junk" if is_invalid_request(index) else row["a"] + 0.1}
                responses.append((index, client.post_predict([row, variant])))

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        futures = [pool.submit(send_requests, 13 * index) for index in range(CLIENT_COUNT)]
        try:
            yield responses
        finally:
            stop_event.set()
    for future in futures:
        future.result()


def wait_for_status(responses, status):
    start = len(responses)
    wait_until(lambda: any(f'"{status}"' in response.text for _, response in responses[start:]))


def check_responses(responses, expected_rows):
    """Assert that each response is correct, or is an error with the right status code."""
    for index, response in responses:
        assert response.status_code in (422 if is_invalid_request(index) else 200, 503), response.text
        if response.status_code != 200:
            continue
        row = response.json()["rows"][0]
        if row["status"] == "ok":
            assert row["id"] == expected_rows[index]["id"]
            assert row["p_1"] == pytest.approx(expected_rows[index]["p_1"])


def test_service_matches_offline_prediction(deployment):
    rows = deployment.client.predict_rows(deployment.rows)
    assert [row["id"] for row in rows] == list(deployment.offline_prediction.index)
    assert [row["status"] for row in rows] == list(deployment.offline_prediction["status"])
    assert get_probabilities(rows) == pytest.approx(list(deployment.offline_prediction["p_1"]), abs=1e-6)


def test_attributions_sum_to_log_odds(deployment):
    (row,) = deployment.client.predict_rows(deployment.rows[-1:], explain=True)
    assert row["base"] + sum(row[f"from_{name}"] for name in NAMES) == pytest.approx(np.log(row["p_1"] / row["p_0"]))


def test_request_with_empty_column_is_rejected(deployment):
    response = deployment.client.post_predict([row | {"a": None} for row in deployment.rows[:20]])
    assert response.status_code == 422
    assert ": 'a'" in response.text


def test_responses_stay_correct_while_node_is_killed_and_restarted(deployment):
    expected_rows = deployment.client.predict_rows(deployment.rows)
    with generate_load(deployment) as responses:
        wait_for_status(responses, "ok")
        deployment.processes["shop"].kill()
        wait_for_status(responses, "without shop")
        deployment.start_process("shop")
        deployment.wait_for_all_nodes()
        wait_for_status(responses, "ok")
    check_responses(responses, expected_rows)


def test_responses_stay_correct_while_node_is_suspended(deployment):
    expected_rows = deployment.client.predict_rows(deployment.rows)
    with generate_load(deployment) as responses:
        deployment.processes["telco"].send_signal(signal.SIGSTOP)
        wait_for_status(responses, "without telco")
        deployment.processes["telco"].send_signal(signal.SIGCONT)
        deployment.wait_for_all_nodes()
    check_responses(responses, expected_rows)


def test_service_reloads_changed_prediction_data(deployment):
    (before,) = deployment.client.predict_rows(deployment.rows[-1:])
    shop = deployment.federation.get_new_customers("shop")
    pd.concat([shop.iloc[:-2], shop.iloc[-1:] + 3]).to_csv(deployment.directory / "shop.csv")
    deleted, increased = deployment.client.predict_rows(deployment.rows[-2:])
    shop.to_csv(deployment.directory / "shop.csv")
    deployment.client.predict_rows(deployment.rows[-1:])  # Waits for the service to reload the restored file.
    assert deleted["status"] == "without shop"
    assert increased["p_1"] > before["p_1"]


def test_service_follows_current_model(deployment):
    before = deployment.client.predict_rows(deployment.rows[:9])
    deployment.use_model(deployment.earlier_model_id)
    after = deployment.client.predict_rows(deployment.rows[:9])
    deployment.use_model(deployment.model_id)
    assert get_probabilities(after) != get_probabilities(before)


def test_node_without_model_is_reported_missing(deployment):
    store = Store(deployment.directory / "shop")
    record_name = f"model-{deployment.model_id}"
    record = store.load(record_name)
    store.delete(record_name)
    deployment.client.wait_until_ready(missing=["shop"])
    store.save(record_name, record)
