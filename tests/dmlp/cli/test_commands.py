"""`flower-dmlp` in separate processes, with the commands of docs/bank.md."""

import json
import math
import re
import shutil
import signal
from contextlib import chdir, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from flower_base.node.identity import NodeIdentity
from flower_base.storage.audit_log import read_summaries
from flower_base.storage.query_budget import QueryBudget
from flower_base.storage.store import Store
from flower_dmlp.owner import ID_BUDGET, VALUE_BUDGET
from sim.transports.processes import find_free_port, open_process_group
from tests.support import (
    TIMEOUT_SECONDS,
    create_service_client,
    open_browser_page,
    override_options,
    read_tutorial_commands,
    run_command,
    wait_until,
)

PARTIES = ("bank", "retailer", "telecom")


def write_exports(first_id, row_count, suffix=""):
    """Write three partly overlapping exports, each in its own format, and return the true labels."""
    rng = np.random.default_rng(first_id)
    ids = pd.Index([f"{row:06d}" for row in range(first_id, first_id + row_count)], name="customer")
    income, spend = rng.normal(size=(2, row_count))
    plan = rng.integers(3, size=row_count)
    days = rng.integers(1000, size=row_count)
    risk = income + spend + (plan - 1) + (days - 500) / 300 + 0.3 * rng.normal(size=row_count)
    labels = pd.Series(np.where(risk > 0.5, "yes", "no"), ids)
    plans = np.array(["prepaid", "basic", "gold"], object)[plan]
    if suffix:
        plans[::40] = "brand new"
    bank = pd.DataFrame({"income": 40_000 + 9_000 * income, "branch": "north"}, ids)
    retailer = pd.DataFrame({"spend": spend.round(3), "note": None}, ids)
    retailer.iloc[::25, 0] = np.nan
    telecom = pd.DataFrame({"plan": plans, "since": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")}, ids)
    if suffix:
        telecom = telecom[["since", "plan"]].rename(columns=str.upper)
        bank.assign(defaulted=labels.str.upper()).to_csv("bank-outcomes.csv")
    else:
        bank["defaulted"] = labels
    bank.to_csv(f"bank{suffix}.csv")
    shuffled_retailer = retailer[20:].sample(frac=1, random_state=1)
    shuffled_retailer.to_csv(f"retailer{suffix}.csv", sep=";", decimal=",", encoding="utf-8-sig")
    telecom[:-30].sample(frac=1, random_state=2).to_csv(f"telecom{suffix}.csv")
    return labels


def replace_exports_with_new_customers():
    for party in PARTIES:
        Path(f"{party}.csv").unlink()
    return write_exports(5000, 400, "-new")


def read_commands():
    """Return the tutorial's commands by name. `separate_` ones use a coordinator that is not a party."""
    blocks = iter(read_tutorial_commands("docs/bank.md"))
    commands = SimpleNamespace()
    (commands.check,) = next(blocks)
    commands.peer_nodes = next(blocks)
    commands.check_disclosure, commands.budget = next(blocks)
    (commands.train,) = next(blocks)
    commands.peer_prediction_nodes = next(blocks)
    (commands.predict,) = next(blocks)
    commands.evaluate, commands.explain = next(blocks)
    commands.serve, commands.curl = next(blocks)
    commands.model_management = next(blocks)
    commands.bank_node, commands.separate_train, commands.bank_prediction_node, commands.separate_predict = next(blocks)
    *commands.gossip_peer_nodes, commands.gossip_train = next(blocks)
    commands.gossip_bank_node = [*commands.bank_node, "--share-labels-with", "retailer,telecom"]
    commands.gossip_nodes = [commands.gossip_bank_node, *commands.gossip_peer_nodes]
    commands.prediction_nodes = [commands.bank_prediction_node, *commands.peer_prediction_nodes]
    return commands


@contextmanager
def enter_tutorial(directory, tls):
    """Change to `directory`, with the exports and certificates, and yield the tutorial's commands."""
    for path in (tls.ca, tls.cert, tls.key):
        shutil.copy(path, directory)
    with chdir(directory):
        write_exports(0, 1200)
        yield read_commands()


@pytest.fixture
def commands(tmp_path, tls):
    with enter_tutorial(tmp_path, tls) as commands:
        yield commands


def start_nodes(group, node_commands):
    return [group.start(command[command.index("--name") + 1], *command) for command in node_commands]


def stop_processes(processes, signal_number=signal.SIGTERM):
    for process in processes:
        process.send_signal(signal_number)
        process.wait()


def run_for_json(group, *command):
    return json.loads(run_command(group, *command, "--json").stdout)


def run_for_error(group, *command):
    return run_command(group, *command, expected_status=1).stderr


def read_scores(path="scores.csv"):
    return pd.read_csv(path, dtype={"id": str}, index_col="id")


def check_scores(scores, labels):
    assert list(scores.columns) == ["prediction", "p_no", "p_yes", "status"]
    assert list(scores.index) == list(labels.index)
    assert roc_auc_score(labels[20:-30] == "yes", scores["p_yes"][20:-30]) > 0.95


def parse_headline(output):
    """Return the federated score and the local baseline's score."""
    return map(float, re.search(r"(\S+) together, (\S+) for bank", output).groups())


class TestEncryptedTutorial:
    """The bank coordinates, and keeps its labels."""

    @pytest.fixture(scope="class")
    @classmethod
    def outputs(cls, tmp_path_factory, tls):
        """Run the tutorial from training to removing a model, and collect each step's output."""
        directory = tmp_path_factory.mktemp("encrypted")
        outputs = SimpleNamespace(report_path=directory / "report.html")
        with enter_tutorial(directory, tls) as commands, open_process_group() as group:
            nodes = start_nodes(group, commands.gossip_peer_nodes)
            outputs.training = run_command(group, *commands.train)
            outputs.first_model_id = outputs.training.stdout.split()[1].rstrip(":")
            outputs.retailer_log = group.read_log("retailer")
            retraining_options = "--overwrite", "--set", "max-rounds=2"
            outputs.gossip_training = run_for_json(group, *commands.gossip_train, *retraining_options)
            outputs.retraining = run_for_json(group, *commands.train, *retraining_options)
            stop_processes(nodes)
            outputs.disclosure = run_command(group, *commands.check_disclosure, "--max-values", "6").stdout
            outputs.budgets = run_command(group, *commands.budget).stdout

            outputs.labels = replace_exports_with_new_customers()
            start_nodes(group, commands.peer_prediction_nodes)
            outputs.prediction_summary = run_command(group, *commands.predict).stdout
            outputs.scores = read_scores()
            outputs.evaluation = run_for_json(group, *commands.evaluate)
            run_command(group, *commands.explain)
            outputs.attributions = read_scores("reasons.csv")
            service = group.start("service", *commands.serve)
            create_service_client(commands.serve).wait_until_ready()
            outputs.response = json.loads(run_command(group, *commands.curl).stdout)
            stop_processes([service])

            models, use, remove, log = (
                [outputs.first_model_id if word == "ID" else word for word in command]
                for command in commands.model_management
            )
            outputs.model_list = run_command(group, *models).stdout
            run_command(group, *commands.predict, "--model", outputs.first_model_id)
            outputs.first_model_scores = read_scores()
            run_command(group, *use)
            run_command(group, *remove)
            outputs.removed_model_error = run_for_error(group, *commands.predict)
            outputs.audit_text = run_command(group, *log).stdout
            outputs.audit_entries = run_for_json(group, *log)
        return outputs

    def test_train_reports_overlap_and_gain(self, outputs):
        assert "retailer has 1,180 rows, and knows 1,180 of the 1,200 ids" in outputs.training.stderr
        federated_auc, baseline_auc = parse_headline(outputs.training.stdout)
        assert federated_auc > 0.95 > 0.85 > baseline_auc

    def test_train_reports_the_cost_of_the_noise(self, outputs):
        assert "raises the log loss by about" in outputs.training.stdout
        assert 0 < outputs.retraining["noise_cost"] < 0.05

    def test_check_estimates_that_a_single_column_is_disclosed(self, outputs):
        assert re.search(r"from 6 values.*\n.*\n spend +[01]\.\d\d +(0\.9\d|1\.00)", outputs.disclosure)

    def test_budget_shows_both_encrypted_trainings(self, outputs):
        assert "values: 8 spent in the last 365 days, 16 of 24 left." in outputs.budgets
        assert "ids: 2,400 spent in the last 30 days" in outputs.budgets

    def test_passive_party_logs_neither_scores_nor_overlap(self, outputs):
        assert not re.search("AUC|knows", outputs.retailer_log)

    def test_sharing_labels_selects_gossip_on_common_rows(self, outputs):
        assert (outputs.gossip_training["blind"], outputs.gossip_training["rows"]) == (False, 1150)

    def test_train_json_reports_encrypted_run(self, outputs):
        training = outputs.retraining
        assert (training["blind"], training["rows"], training["rounds"]) == (True, 1200, 2)
        assert training["auc"] > 0.85

    def test_predict_scores_every_new_customer(self, outputs):
        assert "20 without retailer, 350 ok, 30 without telecom" in outputs.prediction_summary
        check_scores(outputs.scores, outputs.labels)
        assert outputs.scores["p_yes"].between(0, 1).all()

    def test_evaluate_matches_predictions(self, outputs):
        expected_auc = roc_auc_score(outputs.labels == "yes", outputs.scores["p_yes"])
        assert outputs.evaluation["auc"] == pytest.approx(expected_auc)
        assert [group["rows"] for group in outputs.evaluation["by_parties"]] == [350, 30, 20]

    def test_report_renders_offline_on_narrow_screen(self, outputs):
        uri = outputs.report_path.as_uri()
        with open_browser_page(400, offline=True) as (page, requests):
            page.goto(uri)
            assert requests == [uri]
            assert page.evaluate("document.documentElement.scrollWidth") <= 400
            assert page.evaluate("[...document.images].filter(i => i.naturalWidth).length") == 4
            table = page.get_by_role("region", name="What the parties add").inner_text()
        assert re.search(rf"bank alone.*telecom.*all parties\s+{outputs.evaluation['auc']:.4f}", table, re.S)

    def test_attributions_sum_to_log_odds(self, outputs):
        log_odds = outputs.attributions.filter(regex="^base|^from_").sum(axis=1)
        assert list(1 / (1 + np.exp(-log_odds))) == pytest.approx(list(outputs.scores["p_yes"]))

    def test_service_returns_columns_of_prediction_file(self, outputs):
        (row,) = outputs.response["rows"]
        assert list(row) == ["id", *outputs.attributions.columns[:4]]
        assert row["status"] == "ok"

    def test_models_lists_versions_in_order(self, outputs):
        pattern = rf"^  {outputs.first_model_id} .* auc 0.9.*\n.*gossip.*\n\* {outputs.retraining['model_id']}"
        assert re.search(pattern, outputs.model_list)

    def test_predict_uses_requested_model(self, outputs):
        check_scores(outputs.first_model_scores, outputs.labels)
        assert not outputs.first_model_scores["p_yes"].equals(outputs.scores["p_yes"])

    def test_predict_fails_after_passive_party_removes_model(self, outputs):
        assert re.search(f"retailer: .* holds no part of model {outputs.first_model_id}", outputs.removed_model_error)

    def test_log_shows_jobs_and_recipients(self, outputs):
        assert re.search(rf"retailer in the dmlp job \w+, model {outputs.first_model_id}", outputs.audit_text)
        assert {"the server", "bank"} <= {peer for entry in outputs.audit_entries for peer in entry["peers"]}


class TestSeparateCoordinator:
    """The encrypted mode with a coordinator that is not a party. All processes are killed during training."""

    @pytest.fixture(scope="class")
    @classmethod
    def outputs(cls, tmp_path_factory, tls):
        outputs = SimpleNamespace()
        with enter_tutorial(tmp_path_factory.mktemp("separate"), tls) as commands, open_process_group() as group:
            node_commands = [commands.bank_node, *commands.peer_nodes]
            processes = [*start_nodes(group, node_commands), group.start("server", *commands.separate_train)]
            store = Store("telecom-store")
            wait_until(lambda: QueryBudget(store, VALUE_BUDGET, math.inf).get_status().spent >= 2)
            stop_processes(processes, signal.SIGKILL)
            outputs.disclosures = [summary.description for summary in read_summaries(Path("telecom-store"))]

            nodes = start_nodes(group, node_commands)
            outputs.training_json = run_command(group, *commands.separate_train, "--resume", "--json").stdout
            outputs.spent_ids = QueryBudget(store, ID_BUDGET, math.inf).get_status().spent
            outputs.bank_log = group.read_log("bank")
            stop_processes(nodes)

            outputs.labels = replace_exports_with_new_customers()
            bank, *_ = start_nodes(group, commands.prediction_nodes)
            outputs.prediction_summary = run_command(group, *commands.separate_predict).stdout
            outputs.scores = read_scores()
            stop_processes([bank])
            outputs.evaluation = run_command(group, *commands.evaluate).stdout
        return outputs

    def test_audit_log_survives_kill(self, outputs):
        assert any("sums of" in description or "tags" in description for description in outputs.disclosures)

    def test_resume_finishes_without_charging_ids_twice(self, outputs):
        assert json.loads(outputs.training_json)["rounds"] == 6
        assert outputs.spent_ids == 1200

    def test_only_label_holder_sees_validation_scores(self, outputs):
        assert "auc" not in outputs.training_json
        assert "AUC on validation rows: 0.9" in outputs.bank_log

    def test_label_holder_writes_predictions(self, outputs):
        assert "bank has the scores" in outputs.prediction_summary
        check_scores(outputs.scores, outputs.labels)

    def test_label_holder_evaluates_without_server_record(self, outputs):
        assert "bank alone" in outputs.evaluation


class TestGossipTutorial:
    """The bank shares its labels, and the coordinator is not a party."""

    @pytest.fixture(scope="class")
    @classmethod
    def outputs(cls, tmp_path_factory, tls):
        outputs = SimpleNamespace()
        with enter_tutorial(tmp_path_factory.mktemp("gossip"), tls) as commands, open_process_group() as group:
            outputs.data_summary = run_command(group, *commands.check).stdout
            nodes = start_nodes(group, commands.gossip_nodes)
            outputs.training = run_command(group, *commands.separate_train)
            outputs.node_logs = [group.read_log(party) for party in PARTIES]
            outputs.retraining_error = run_for_error(group, *commands.separate_train)
            outputs.retraining = run_for_json(group, *commands.separate_train, "--overwrite")
            stop_processes(nodes)

            outputs.labels = replace_exports_with_new_customers()
            start_nodes(group, commands.prediction_nodes)
            run_command(group, *commands.separate_predict, "--out", "scores.csv")
            outputs.scores = read_scores()
            Path("ids.csv").write_text("customer\n005100\n=1+1\n")
            run_command(group, *commands.separate_predict, "--out", "scores.csv", "--ids", "ids.csv")
            outputs.requested_scores = read_scores()
        return outputs

    def test_check_reports_row_count(self, outputs):
        assert "1,200 rows" in outputs.data_summary

    def test_train_reports_overlap_and_gain(self, outputs):
        assert "1,150 rows are common" in outputs.training.stderr
        federated_auc, baseline_auc = parse_headline(outputs.training.stdout)
        assert federated_auc > 0.95 > 0.85 > baseline_auc

    def test_all_parties_log_same_fingerprint(self, outputs):
        fingerprint = outputs.training.stdout.split("roster ")[1].split(".")[0]
        assert all(fingerprint in log for log in outputs.node_logs)

    def test_retraining_requires_overwrite(self, outputs):
        assert "--overwrite" in outputs.retraining_error

    def test_retraining_reproduces_score_as_json(self, outputs):
        federated_auc, _ = parse_headline(outputs.training.stdout)
        assert outputs.retraining["auc"] == pytest.approx(federated_auc, abs=1e-4)
        assert {"preset", "accuracy", "rounds", "seconds", "bytes_up", "bytes_down"} <= set(outputs.retraining)

    def test_predict_marks_rows_that_a_party_lacks(self, outputs):
        check_scores(outputs.scores, outputs.labels)
        expected = ["missing at retailer"] * 20 + ["ok"] * 350 + ["missing at telecom"] * 30
        assert list(outputs.scores["status"]) == expected

    def test_predict_scores_requested_ids_and_escapes_formulas(self, outputs):
        assert list(outputs.requested_scores.index) == ["005100", "'=1+1"]
        expected = outputs.scores["p_yes"]["005100"]
        assert outputs.requested_scores["p_yes"]["005100"] == pytest.approx(expected, abs=1e-6)


def test_label_only_holder_trains_after_leaking_column_is_dropped(group, tmp_path):
    ids = pd.DataFrame({"branch": np.arange(400) % 2, "id": np.arange(400) // 2})
    spend, noise = np.random.default_rng(0).normal(size=(2, 400))
    y = (spend + noise / 2 > 0).astype(int)
    ids.assign(y=y).to_csv(tmp_path / "a.csv", index=False)
    ids.to_csv(tmp_path / "a-new.csv", index=False)
    ids.assign(spend=spend, paid=1 - y).to_csv(tmp_path / "b.csv", index=False)
    address = f"127.0.0.1:{find_free_port()}"

    def create_command(action, name, data_file, *options):
        party_options = "--name", name, "--id", "branch", "--id", "id", "--store", tmp_path / name
        address_flag = "--server" if action == "node" else "--listen"
        return "flower-dmlp", action, *party_options, "--data", tmp_path / data_file, address_flag, address, *options

    train = create_command("train", "a", "a.csv", "--label", "y", "--nodes", 1, "--set", "max-rounds=2")
    leaking_node = group.start("b", *create_command("node", "b", "b.csv"))
    assert "not kept:\n  - The columns of b give the label away" in run_for_error(group, *train)
    stop_processes([leaking_node])

    group.start("b", *create_command("node", "b", "b.csv", "--drop", "paid", "--predict-data", tmp_path / "b.csv"))
    assert "0.5000 for a alone" in run_command(group, *train).stdout
    run_command(group, *create_command("predict", "a", "a-new.csv", "--out", tmp_path / "out.csv"))
    assert (pd.read_csv(tmp_path / "out.csv")["prediction"] == y).mean() > 0.8


def test_gossip_reaches_same_result_after_node_and_server_are_killed(commands, group):
    train = [*commands.separate_train, "--set", "max-rounds=150", "--set", "patience=150", "--set", "local-steps=30"]
    nodes = start_nodes(group, commands.gossip_nodes)
    expected = run_for_json(group, *override_options(train, "--store", "fault-free"))

    def get_checkpoint_round():
        store = Store("model")
        return store.load("checkpoint").meta["round"] if "checkpoint" in store else 0

    server = group.start("server", *train, "--checkpoint-every", 0)
    wait_until(lambda: get_checkpoint_round() > 3)
    nodes[1].kill()
    group.start("restarted retailer", *commands.gossip_nodes[1])
    wait_until(lambda: "retailer restarted" in group.read_log("server"))
    restart_round = get_checkpoint_round()
    wait_until(lambda: get_checkpoint_round() > restart_round + 3)
    stop_processes([server], signal.SIGKILL)

    assert "--resume" in run_for_error(group, *train)
    resumed = run_for_json(group, *train, "--resume")
    assert resumed["history"] == expected["history"]
    for party in PARTIES:
        store = Store(f"{party}-store")
        np.testing.assert_array_equal(
            store.load(f"model-{resumed['model_id']}").arrays["weights"],
            store.load(f"model-{expected['model_id']}").arrays["weights"],
        )


def test_node_with_untrusted_key_is_rejected_and_run_continues(commands, group):
    public_key = NodeIdentity("bank", Store("bank-store")).key_pair.public_key.hex()
    server = group.start("server", *commands.separate_train, "--trust", f"bank={public_key}")
    group.start("impostor", *override_options(commands.gossip_bank_node, "--store", "other-store"))
    wait_until(lambda: "another key" in group.read_log("impostor"))
    start_nodes(group, commands.gossip_nodes)
    assert server.wait(TIMEOUT_SECONDS) == 0
    assert "1,150 rows" in group.read_log("server")


@pytest.mark.parametrize(
    ("command_name", "options", "message"),
    [
        ("gossip_bank_node", ["--label", "default", "--timeout", "0"], "Did you mean 'defaulted'"),
        ("gossip_bank_node", ["--timeout", "0"], "Waiting for a server"),
        ("gossip_bank_node", ["--label", "income", "--label", "defaulted"], "--label is given 2 times"),
        ("gossip_bank_node", ["--text", "income", "--date", "income"], "'income' is given as text and as date"),
        ("separate_train", ["--set", "hiden-units=3"], "Did you mean `hidden-units`"),
        ("separate_train", ["--timeout", "0"], "Too few nodes: bank, retailer, telecom did not join"),
        ("separate_train", ["--seed", "1", "--set", "seed=2"], "'seed' is given as 1 and as 2"),
        ("separate_train", ["--label", "defaulted"], "--label configures a party's node. Pass --name too"),
        ("separate_train", ["--name", "bank"], "Pass --data too"),
        ("separate_predict", ["--out", "scores.csv"], "no finished model"),
    ],
)
def test_invalid_usage_prints_remedy_without_traceback(commands, group, command_name, options, message):
    error = run_for_error(group, *override_options(getattr(commands, command_name), *options))
    assert message in error
    assert "Traceback" not in error


def test_server_does_not_wait_for_node_with_unreadable_file(commands, group):
    server = group.start("server", *commands.separate_train)
    wait_until(lambda: "Listening" in group.read_log("server"))
    assert "'secret'" in run_for_error(group, *override_options(commands.peer_nodes[0], "--id", "secret"))
    assert server.wait(TIMEOUT_SECONDS) == 1
    assert "retailer cannot take part" in group.read_log("server")
    assert "secret" not in group.read_log("server")


class TestResume:
    """`--resume` after a finished run, and after a later run that was killed while it waited for nodes."""

    @pytest.fixture(scope="class")
    @classmethod
    def outputs(cls, tmp_path_factory, tls):
        outputs = SimpleNamespace()
        with enter_tutorial(tmp_path_factory.mktemp("resume"), tls) as commands, open_process_group() as group:
            train = commands.separate_train
            start_nodes(group, commands.gossip_nodes)
            outputs.finished_run = run_for_json(group, *train, "--set", "max-rounds=2")
            outputs.redundant_resume = run_command(group, *train, "--resume", "--json")

            train_without_nodes = override_options(train, "--listen", f"127.0.0.1:{find_free_port()}")
            waiting = group.start("waiting", *train_without_nodes, "--overwrite", "--set", "max-rounds=3")
            wait_until(lambda: "Listening" in group.read_log("waiting"))
            outputs.concurrent_run_error = run_for_error(group, *train, "--overwrite")
            stop_processes([waiting], signal.SIGKILL)
            outputs.resumed_run = run_for_json(group, *train, "--resume")
        return outputs

    def test_resume_reports_finished_run(self, outputs):
        assert "nothing to resume" in outputs.redundant_resume.stderr
        assert json.loads(outputs.redundant_resume.stdout)["model_id"] == outputs.finished_run["model_id"]

    def test_waiting_run_locks_store(self, outputs):
        assert "Another training is using" in outputs.concurrent_run_error

    def test_run_killed_while_waiting_resumes_with_its_settings(self, outputs):
        assert outputs.resumed_run["rounds"] == 3


def test_output_contains_no_control_characters(group, tmp_path):
    escape = "\x1b]0;x\x07\x9b2J\u202e"
    lines = [f"{escape}{row},{escape}{row % 2},{escape}{row % 3}" for row in range(9)]
    (tmp_path / "a.csv").write_text("\n".join([f"id,y,name{escape}", *lines]))
    check = "flower-dmlp", "check", "--id", "id"
    summary = run_command(group, *check, "--data", tmp_path / "a.csv", "--label", "y").stdout
    error = run_for_error(group, *check, "--data", escape, "--label", f"z{escape}")
    assert "9 rows" in summary
    assert (summary + error).replace("\n", "").isprintable()


def test_prediction_reuses_column_formats_and_compound_ids_of_training(group, tmp_path):
    row = np.arange(600)
    postcode = 10_000 + row * 7 % 30 * 997
    rate = row * 11 % 41 / 10
    ids = pd.DataFrame({"branch": np.where(row % 2, "N", "S"), "id": row // 2})
    labels = (row * 7 % 30 % 2 == 1) & (rate < 3)
    ids.assign(y=labels.astype(int), age=row % 17, w=1 + row % 3).to_csv(tmp_path / "a.csv", index=False)
    ids.assign(postcode=postcode, rate=rate).to_csv(tmp_path / "b.csv", index=False, decimal=",")
    (tmp_path / "a-new.csv").write_text("branch,id,age\nN,1,3\nS,1,3\n")
    (tmp_path / "b-new.csv").write_text(
        'branch,id,postcode,rate,seen\nS,1,11994,"2,250",01/02/2024\nN,1,10997,"2,250",03/04/2024\n'
    )
    address = f"127.0.0.1:{find_free_port()}"
    node_options = {"a": "--label y --weight w --share-labels-with b", "b": "--text postcode --accept-labels-from a"}
    for name, options in node_options.items():
        files = f"--data {tmp_path / name}.csv --predict-data {tmp_path / name}-new.csv"
        node = f"node --name {name} --store {tmp_path / name} --server {address} {files} {options}"
        group.start(name, "flower-dmlp", *node.split(), "--id", "branch", "--id", "id")
    server_options = "--listen", address, "--store", tmp_path / "model"
    training = run_for_json(group, "flower-dmlp", "train", *server_options, "--nodes", 2)
    assert training["rows"] == 600
    assert training["auc"] > 0.95
    run_command(group, "flower-dmlp", "predict", *server_options, "--out", tmp_path / "out.csv")
    assert read_scores(tmp_path / "out.csv")["prediction"].to_dict() == {"N|1": 1, "S|1": 0}
