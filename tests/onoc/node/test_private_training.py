"""What a node with `epsilon` stores, sends and spends."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

from flower_base.cli.command import show_audit_log_command
from flower_base.cli.options import SettingsOptions
from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.serialization import decode
from flower_base.storage.store import Store
from flower_onoc import OnocClassifier, OnocConfig, Owner
from flower_onoc.cli.commands import fit_command, list_models_command, remove_command
from flower_onoc.cli.options import OwnerOptions, TrainingDataOptions
from flower_onoc.messages import TRAIN_PURPOSE, NodeMetadata
from flower_onoc.models import private_statistics
from flower_onoc.node.handler import OnocNode
from flower_onoc.node.privacy_ledger import PrivacyLedger
from tests.onoc.federation import create_runtime, generate_blob_probes, generate_blobs, run_job, start_job

KERNEL_CONFIG = OnocConfig(decoder="kernel")
REFERENCE = np.vstack([generate_blobs(label, 20, seed=2) for label in range(3)])
OWNER = Owner(reference=REFERENCE, epsilon=8)
PROBES, LABELS = generate_blob_probes(30)


@pytest.fixture(autouse=True)
def releases(monkeypatch):
    """Seeds the noise, and uses fewer kernel features for speed. The list has each release's output."""
    rng = np.random.default_rng(0)
    outputs = []

    def add_noise(statistic, standard_deviation):
        outputs.append(rng.normal(statistic, standard_deviation))
        return outputs[-1]

    monkeypatch.setattr(private_statistics, "add_gaussian_noise", add_noise)
    monkeypatch.setattr("flower_onoc.encoders.basic._FOURIER_FREQUENCIES", 64)
    return outputs


def get_metadata(runtime, purpose="predict"):
    return decode(start_job(runtime, purpose).metadata, [NodeMetadata])


def get_spent(identity):
    return PrivacyLedger.load(identity.store).compute_spent()


def test_adjacent_data_give_same_messages_and_records_under_same_releases(monkeypatch, releases):
    frame = pd.DataFrame(generate_blobs(0, 200)).assign(ward=np.nan)
    owner = Owner(reference=pd.DataFrame(REFERENCE).assign(ward="a"), epsilon=8)
    extra_row = pd.DataFrame([[1e9, np.nan, -999, 0]]).assign(ward="rare")

    def train(x):
        runtime = create_runtime("node", x, 0, owner)
        handshake = get_metadata(runtime, TRAIN_PURPOSE)
        run_job([runtime], config=KERNEL_CONFIG)
        metadata = get_metadata(runtime).model_copy(update={"model_id": None})
        record = runtime.node.models[0].to_record()
        return handshake, metadata, record.meta, record.arrays

    expected = train(frame)
    outputs = iter(releases)
    monkeypatch.setattr(private_statistics, "add_gaussian_noise", lambda *_: next(outputs))
    np.testing.assert_equal(train(pd.concat([frame, extra_row])), expected)


def test_nodes_of_unequal_size_and_epsilon_classify_with_both_query_modes():
    runtimes = [
        create_runtime(f"n{label}", generate_blobs(label, size), label, Owner(reference=REFERENCE, epsilon=epsilon))
        for label, (size, epsilon) in enumerate([(2000, 8), (100, 8), (400, 1)])
    ]
    plaintext = run_job(runtimes, PROBES, KERNEL_CONFIG)
    encrypted = run_job(runtimes, PROBES[:4], None, query_mode="hidden", owner=Owner(reference=REFERENCE))
    assert (plaintext.labels == LABELS).mean() > 0.95
    np.testing.assert_allclose(encrypted.errors, plaintext.errors[:4], atol=0.05)


def test_estimator_classifies_images():
    digits = load_digits(n_class=3)
    images = (digits.images * 15).astype(np.uint8)
    classifier = OnocClassifier(epsilon=8, probes="rounded").fit(images[:400], digits.target[:400])
    assert classifier.score(images[400:], digits.target[400:]) > 0.85
    with pytest.raises(UserError, match="Pixels must be"):  # The largest pixel must not rescale the others.
        classifier.fit(digits.images, digits.target)


def test_federation_of_private_and_other_models_is_refused_before_any_fit():
    private = create_runtime("a", generate_blobs(0, 100), 0, OWNER)
    with pytest.raises(UserError, match="differential privacy is on at a; absent at b"):
        run_job([private, create_runtime("b", generate_blobs(1), 1, Owner(reference=REFERENCE))], config=KERNEL_CONFIG)
    assert get_spent(private.identity) == (0, 0)


def test_repeated_training_jobs_spend_once():
    runtime = create_runtime("node", generate_blobs(0, 100), 0, OWNER)
    for seed in range(3):
        run_job([runtime], config=OnocConfig(decoder="kernel", seed=seed))
    privacy = get_metadata(runtime).privacy
    assert (privacy.epsilon, privacy.delta) == (8, 1e-5)


@pytest.mark.parametrize("small_classes", ["refuse", "skip"])
def test_job_does_not_replace_private_models(tmp_path, small_classes):
    identity = NodeIdentity("node", Store(tmp_path))
    owner = Owner(reference=REFERENCE, epsilon=8, small_classes=small_classes)
    runtime = NodeRuntime(identity, OnocNode(identity, lambda: (generate_blobs(0, 100), 0), owner, replace_models=True))
    run_job([runtime], config=KERNEL_CONFIG)
    with pytest.raises(UserError, match="would spend `epsilon` again"):
        run_job([runtime], config=KERNEL_CONFIG)
    assert get_spent(identity) == (8, 1e-5)
    assert len(run_job([runtime], PROBES, None).labels) == len(PROBES)


class TestSmallClass:
    X = np.vstack([generate_blobs(0, 400), generate_blobs(1, 3)])
    Y = np.repeat([0, 1], [400, 3])

    def create_runtime(self, small_classes):
        return create_runtime(
            "node", self.X, self.Y, Owner(reference=REFERENCE, epsilon=3, small_classes=small_classes)
        )

    @pytest.mark.parametrize("small_classes", ["refuse", "keep"])
    def test_fit_stops_and_is_charged_once(self, small_classes):
        runtime = self.create_runtime(small_classes)
        with pytest.raises(UserError, match="1 of the node's classes are too small for epsilon 3"):
            run_job([runtime], config=KERNEL_CONFIG)
        with pytest.raises(UserError, match="already spent privacy on 1"):
            run_job([runtime], config=KERNEL_CONFIG)
        assert list(PrivacyLedger.load(runtime.identity.store).fits.values()) == [[(3, 1e-5)]] * 2
        assert [label for label, _ in get_metadata(runtime).classes] == [0]

    def test_skipped_class_is_not_tried_again(self, releases):
        runtime = self.create_runtime("skip")
        for _ in range(2):
            assert run_job([runtime], PROBES, KERNEL_CONFIG).classes.tolist() == [0]
        assert len(releases) == 4 + 1


@pytest.mark.parametrize(("max_probes", "expected"), [(None, None), (math.inf, None), (20_000, 20_000)])
def test_private_models_have_no_query_budget_by_default(max_probes, expected):
    trained = create_runtime("node", generate_blobs(0, 100), 0, OWNER)
    run_job([trained], config=KERNEL_CONFIG)
    runtime = create_runtime("node", owner=Owner(reference=REFERENCE, max_probes=max_probes), identity=trained.identity)
    usage = get_metadata(runtime).probe_usage
    assert (usage and usage.limit) == expected
    assert runtime.node.get_query_budget().get_status().limit == expected


class TestCommands:
    @pytest.fixture
    def fit(self, tmp_path):
        pd.DataFrame(generate_blobs(0, 100), columns=list("abcd")).to_csv(tmp_path / "rows.csv", index=False)
        pd.DataFrame(REFERENCE, columns=list("abcd")).to_csv(tmp_path / "public.csv", index=False)

        def fit_store(epsilon, overwrite=False):
            fit_command(
                tmp_path / "rows.csv",
                tmp_path / "store",
                TrainingDataOptions(class_name="flu"),
                SettingsOptions(assignments=["decoder=kernel"]),
                OwnerOptions(reference=tmp_path / "public.csv", epsilon=epsilon),
                overwrite,
            )

        return fit_store

    def test_models_and_audit_log_state_total_of_all_fits(self, fit, tmp_path, capsys):
        fit(8)
        remove_command(tmp_path / "store", class_name="flu")
        with pytest.raises(UserError, match="already spent"):
            fit(8)
        fit(5, overwrite=True)
        assert "epsilon 13 and delta 2e-05 spent" in capsys.readouterr().out
        identity = NodeIdentity("node", Store(tmp_path / "store"))
        runtime = create_runtime("node", owner=Owner(reference=tmp_path / "public.csv"), identity=identity)
        run_job([runtime], pd.DataFrame(PROBES, columns=list("abcd")), None)
        for command in (list_models_command, show_audit_log_command):
            command(tmp_path / "store")
            assert "epsilon 13 and delta 2e-05 spent" in " ".join(capsys.readouterr().out.split())
            command(tmp_path / "store", as_json=True)
            assert json.loads(capsys.readouterr().out)[-1]["epsilon"] == 13

    @pytest.mark.parametrize(
        ("first", "second", "message"), [(8, None, "all its training needs it"), (None, 8, "would not cover")]
    )
    def test_store_does_not_mix_private_and_other_fits(self, fit, first, second, message):
        fit(first)
        with pytest.raises(UserError, match=message):
            fit(second, overwrite=True)
