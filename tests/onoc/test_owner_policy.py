"""For each option of `Owner`, tests that no setting, mode or message order of a server gets around it."""

import math
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from torch import nn

from flower_base.crypto.bfv import SecretKey
from flower_base.crypto.encrypted_matmul import decrypt_product
from flower_base.crypto.keys import KeyPair
from flower_base.crypto.quadratic_form import ERROR_RANGE, decrypt_errors, encrypt_probes, select_layout
from flower_base.crypto.secure_channel import PeerKeys, SecureChannel
from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime
from flower_base.protocol.serialization import decode, encode
from flower_base.storage.store import Store
from flower_onoc import OnocConfig, Owner, distortions
from flower_onoc.messages import (
    METHOD,
    TRAIN_PURPOSE,
    EncryptedQueryReply,
    EncryptedQueryRequest,
    EvaluateReply,
    EvaluateRequest,
    NodeMetadata,
    PlaintextQueryReply,
    PlaintextQueryRequest,
    TrainRequest,
)
from flower_onoc.models import autoencoder, mixture, subspace
from flower_onoc.models.quantizer import quantize
from flower_onoc.models.subspace_decoders import SubspaceDecoder
from flower_onoc.node import federated_evaluation
from flower_onoc.node.federated_evaluation import PeerQuery, PeerReply
from flower_onoc.node.handler import OnocNode
from flower_onoc.samples import Table
from tests.onoc.federation import (
    TINY_CONFIG,
    create_runtime,
    generate_blobs,
    get_spent_probes,
    load_digit_images,
    run_job,
    send_request,
    start_job,
)

SUBSPACE_CONFIG = OnocConfig(decoder="subspace")
PAPER_CONFIG = OnocConfig(preset="paper", image_size=8, max_epochs=1)
ROWS = generate_blobs(0)
FEATURES = np.arange(12, dtype=np.int16).reshape(3, 4)
TESTED_OPTIONS = set()


def covers_options(*options):
    """Declare the options of `Owner` that a test is about."""
    TESTED_OPTIONS.update(options)
    return lambda test: test


def test_every_owner_option_has_a_test():
    assert {option.name for option in fields(Owner)} == TESTED_OPTIONS


def create_trained_runtime(owner=None, load_test=None):
    identity = NodeIdentity("node", seed=1)
    OnocNode(identity, lambda: (ROWS, 0), owner).fit(SUBSPACE_CONFIG)
    runtime = NodeRuntime(identity, OnocNode(identity, owner=owner, load_test=load_test))
    start_job(runtime)
    return runtime


def build_linear_module():
    return nn.Linear(4, 4)


def create_plaintext_request(rows=ROWS[:3], rejection_rate=None):
    return PlaintextQueryRequest.from_samples(Table.from_array_like(rows), 40, rejection_rate)


def create_rounded_request(**changes):
    arguments = {"common_size": 40, "scale": 10, "probe_count": 3, "plaintext": FEATURES}
    return EncryptedQueryRequest.model_validate(arguments | changes)


def create_encrypted_request(key, probe_count):
    """Return a request whose ciphertexts hold all of `FEATURES`, whatever `probe_count` declares, and its layout."""
    layout = select_layout(probe_count, row_count=2, column_count=4)
    blocks = encrypt_probes(key, layout, np.resize(FEATURES, (layout.vector_count, 4)))
    return create_rounded_request(
        probe_count=probe_count, plaintext=None, public_key=key.public_key, blocks=blocks
    ), layout


class ServerAsPeer:
    """A server that joins an evaluation as the node `peer`, so that it can write and read encrypted messages."""

    def __init__(self, runtime):
        self.runtime = runtime
        self.key_pair = KeyPair()
        self.start_job()

    def start_job(self):
        handshake = start_job(self.runtime)
        keys = {"node": handshake.public_key, "peer": self.key_pair.public_key}
        self.peers = PeerKeys(token=b"token", keys=keys, nonces={"node": handshake.nonce, "peer": b"nonce"})
        self.channel = SecureChannel(METHOD, "peer", self.key_pair, self.peers)
        metadata = decode(handshake.metadata, [NodeMetadata])
        self.metadata = {"node": metadata, "peer": metadata.model_copy(update={"classes": [(1, 40)]})}

    def create_request(self, step, query=None, error=None):
        """Create a step with the peer's `query`, and with its `error` for one of the node's test rows."""
        queries = {}
        replies = {}
        if query:
            queries["peer"] = self.channel.encrypt(PeerQuery(request=query), "node", ("question", step - 1))
        if error is not None:
            reply = PeerReply(reply=PlaintextQueryReply(errors=np.array([[error]])))
            replies["peer"] = self.channel.encrypt(reply, "node", ("answer", step - 2))
        return EvaluateRequest(peers=self.peers, metadata=self.metadata, step=step, queries=queries, replies=replies)

    def send_request(self, request):
        return send_request(self.runtime, request, EvaluateReply)

    def send_step(self, step, query=None, error=None):
        return self.send_request(self.create_request(step, query, error))


@covers_options("max_probes")
class TestMaxProbes:
    @pytest.mark.parametrize("limit", [-1, math.nan, "5"])
    def test_invalid_limit_is_rejected(self, limit):
        with pytest.raises(UserError, match="`max_probes` must be a count"):
            Owner(max_probes=limit)

    @pytest.mark.parametrize("is_relayed", [False, True], ids=["direct", "from-peer"])
    @pytest.mark.parametrize("mode", ["open", "rounded", "hidden"])
    def test_node_refuses_server_that_ignores_its_limit(self, mode, is_relayed):
        runtime = create_trained_runtime(Owner(max_probes=2))
        if mode == "hidden":
            query, _ = create_encrypted_request(SecretKey(), 3)
        else:
            query = create_plaintext_request() if mode == "open" else create_rounded_request()
        request = ServerAsPeer(runtime).create_request(1, query) if is_relayed else query
        with pytest.raises(UserError, match=r"--max-probes 3 or more, or passes `Owner\(max_probes=3\)`"):
            send_request(runtime, request, EvaluateReply)

    def test_every_image_of_every_stack_is_charged(self):
        runtime = create_runtime("node", load_digit_images(0), 0)
        run_job([runtime])
        stacks = [load_digit_images(1, slice(2)), np.zeros((4, 3, 9, 9), np.uint8)]
        reply = send_request(runtime, PlaintextQueryRequest(common_size=40, images=stacks), PlaintextQueryReply)
        assert len(reply.errors) == get_spent_probes(runtime) == 6

    @pytest.mark.parametrize("features", [FEATURES, FEATURES[None]], ids=["more-rows", "more-axes"])
    def test_plaintext_field_cannot_exceed_probe_count(self, features):
        runtime = create_trained_runtime()
        with pytest.raises(UserError, match=r"must have shape \(1, 4\)"):
            send_request(runtime, create_rounded_request(probe_count=1, plaintext=features), EncryptedQueryReply)
        assert get_spent_probes(runtime) == 0

    def test_plaintext_field_returns_no_more_bits_than_ciphertext(self):
        request = create_rounded_request(plaintext=FEATURES * 1e5)
        reply = send_request(create_trained_runtime(), request, EncryptedQueryReply)
        assert all(value in ERROR_RANGE for value in reply.plaintext.ravel().tolist())

    def test_slots_beyond_probe_count_are_not_answered(self):
        runtime = create_trained_runtime()
        expected = send_request(runtime, create_rounded_request(), EncryptedQueryReply).plaintext[:, 0]
        key = SecretKey()
        request, layout = create_encrypted_request(key, 3)
        assert layout.vector_count > 3
        (blocks,) = send_request(runtime, request, EncryptedQueryReply).blocks
        squared_norms = np.resize(np.square(FEATURES).sum(axis=1), layout.vector_count)
        is_answered = decrypt_errors(key, layout, squared_norms, blocks) == np.resize(expected, layout.vector_count)
        assert np.flatnonzero(is_answered).tolist() == [0, 1, 2]

    def test_blocks_beyond_probe_count_are_refused(self):
        request, _ = create_encrypted_request(SecretKey(), 1)
        request = request.model_copy(update={"blocks": request.blocks * 2})
        with pytest.raises(UserError, match="must have 1 blocks"):
            send_request(create_trained_runtime(), request, EncryptedQueryReply)

    def test_request_without_probes_gets_no_threshold(self):
        runtime = create_trained_runtime(Owner(reference=ROWS))
        with pytest.raises(UserError, match="has no probes"):
            send_request(runtime, create_plaintext_request(ROWS[:0], 0.5), PlaintextQueryReply)

    def test_free_refusals_do_not_distinguish_models_with_equal_metadata(self):
        def get_refusals(rows):
            runtime = create_runtime("node", rows, 0)
            run_job([runtime], config=SUBSPACE_CONFIG)
            requests = (create_rounded_request(scale=scale, probe_count=1) for scale in np.geomspace(50, 300, 200))
            replies = [runtime(encode(request)) for request in requests]
            return decode(start_job(runtime).metadata, [NodeMetadata]).feature_scale, replies

        feature_scale, refusals = get_refusals(ROWS)
        assert len(set(refusals)) == 2  # One about the shape, and one about the scale.
        assert get_refusals(ROWS * 1.02) == (feature_scale, refusals)

    def test_encrypted_retry_is_free_and_decrypts_to_same_values(self):
        runtime = create_trained_runtime()
        key = SecretKey()
        request, layout = create_encrypted_request(key, 1)

        def get_masked_values(request):
            ((block,),) = send_request(runtime, request, EncryptedQueryReply).blocks
            return decrypt_product(key, layout, "right", block)[0].tolist()

        expected = get_masked_values(request)
        start_job(runtime)
        assert get_masked_values(request) == expected
        assert get_spent_probes(runtime) == 1
        assert get_masked_values(create_encrypted_request(key, 1)[0]) != expected
        assert get_spent_probes(runtime) == 2

    def test_same_probes_are_charged_again_for_other_options_or_models(self):
        runtime = create_trained_runtime()
        for rejection_rate in (None, None, 0.5):
            send_request(runtime, create_plaintext_request(rejection_rate=rejection_rate), PlaintextQueryReply)
        assert get_spent_probes(runtime) == 6
        OnocNode(runtime.identity, lambda: (generate_blobs(1), 0)).fit(overwrite=True)
        start_job(runtime)
        send_request(runtime, create_plaintext_request(), PlaintextQueryReply)
        assert get_spent_probes(runtime) == 9

    def test_reused_token_and_step_do_not_make_other_probes_free(self):
        server = ServerAsPeer(create_trained_runtime())
        for rows in (ROWS[:3], ROWS[:3], ROWS[3:6]):
            server.send_step(1, create_plaintext_request(rows))
        assert get_spent_probes(server.runtime) == 6

    def test_messages_of_earlier_job_or_other_step_are_refused(self):
        server = ServerAsPeer(create_trained_runtime())
        request = server.create_request(1, create_plaintext_request())
        with pytest.raises(UserError, match="altered, replayed or misdirected"):
            server.send_request(request.model_copy(update={"step": 2}))
        server.start_job()
        with pytest.raises(UserError, match="wrong key or nonce"):
            server.send_request(request)
        with pytest.raises(UserError, match="altered, replayed or misdirected"):
            server.send_request(request.model_copy(update={"peers": server.peers}))


@covers_options("open_probes")
class TestLocalTestData:
    @pytest.fixture
    def server(self, monkeypatch):
        """The node has two test rows, in one batch each. Its last step is therefore 3."""
        monkeypatch.setattr(federated_evaluation, "MAX_BATCH_ROWS", 1)
        return ServerAsPeer(create_trained_runtime(Owner(open_probes=True), lambda: (ROWS[:2], 0)))

    @pytest.mark.parametrize("open_probes", [False, True])
    def test_plaintext_peer_does_not_change_query_mode(self, open_probes):
        server = ServerAsPeer(create_trained_runtime(Owner(open_probes=open_probes), lambda: (ROWS[:2], 0)))
        ciphertext = server.send_step(0, create_plaintext_request()).queries["peer"]
        query = server.channel.decrypt(ciphertext, PeerQuery, "node", ("question", 0)).request
        assert isinstance(query, PlaintextQueryRequest) == open_probes
        assert getattr(query, "plaintext", None) is None

    def test_decoder_without_encryption_does_not_cause_plaintext(self):
        server = ServerAsPeer(create_trained_runtime(load_test=lambda: (ROWS[:2], 0)))
        server.metadata["node"] = server.metadata["node"].model_copy(update={"config": OnocConfig(decoder="mixture")})
        with pytest.raises(UserError, match=r"`Owner\(open_probes=True\)`"):
            server.send_step(0)

    @pytest.mark.parametrize("is_new_process", [False, True])
    def test_replay_with_other_errors_gives_same_count(self, server, is_new_process):
        for step in range(3):
            server.send_step(step, error=99.0)
        assert server.send_step(3, error=99.0).correct_count == 2
        if is_new_process:
            server.runtime.restore_snapshot(server.runtime.save_snapshot())
        assert server.send_step(3, error=-99.0).correct_count == 2
        assert get_spent_probes(server.runtime) == 0  # The node's errors for its test data stay on the node.

    @pytest.mark.parametrize("step", [0, 3, 99])
    def test_step_out_of_order_is_refused_and_not_charged(self, server, step):
        server.send_step(0)
        server.send_step(1)
        with pytest.raises(UserError, match=f"`step` must be 2, but is {step}"):
            server.send_step(step, create_plaintext_request(), error=99.0)
        assert get_spent_probes(server.runtime) == 0

    def test_participants_cannot_change_during_evaluation(self, server):
        server.send_step(0)
        server.runtime.restore_snapshot(server.runtime.save_snapshot())
        del server.metadata["peer"]
        with pytest.raises(UserError, match="changed during the job"):
            server.send_step(1)


@covers_options("floor", "grain", "quantizer", "allow_paper_decoder")
class TestClusters:
    @pytest.fixture
    def get_cluster_sizes(self, monkeypatch):
        """Return a function that trains on 160 images, and returns the cluster sizes of the stored model."""
        clusterings = []

        def record_clusters(*arguments):
            clusterings.append(quantize(*arguments))
            return clusterings[-1]

        def train_node(config, centroids, **options):
            owner = Owner(allow_paper_decoder=True, **options)
            config = config.model_copy(update={"centroids": centroids})
            run_job([create_runtime("node", load_digit_images(1, slice(160)), 1, owner)], config=config)
            return np.bincount(clusterings[-1])

        for module in (autoencoder, mixture, subspace):
            monkeypatch.setattr(module, "quantize", record_clusters)
        return train_node

    @pytest.mark.parametrize(
        "config",
        [TINY_CONFIG, TINY_CONFIG.model_copy(update={"decoder": "mixture"}), PAPER_CONFIG],
        ids=["subspace", "mixture", "paper"],
    )
    def test_most_centroids_respect_floor_and_grain(self, get_cluster_sizes, config):
        sizes = get_cluster_sizes(config, 2000, floor=20, grain=50)
        assert sizes.min() >= 20
        assert sizes.mean() >= 50

    @pytest.mark.parametrize(("grain", "centroids", "expected"), [(40, 4, 40), (None, 13, 12)])
    def test_few_centroids_do_not_relax_grain(self, get_cluster_sizes, grain, centroids, expected):
        assert get_cluster_sizes(TINY_CONFIG, centroids, grain=grain).min() >= expected

    def test_custom_quantizer_is_limited_by_grain(self, get_cluster_sizes):
        def assign_round_robin(features, max_clusters, min_size, rng):
            return np.arange(len(features)) % min(max_clusters, max(len(features) // min_size, 1))

        assert get_cluster_sizes(TINY_CONFIG, 2000, grain=80, quantizer=assign_round_robin).tolist() == [80, 80]

    def test_higher_floor_stores_no_rarer_category(self):
        frame = pd.DataFrame({"age": np.arange(60), "ward": ["rare"] * 4 + ["east"] * 56})
        runtime = create_runtime("node", frame, 0, Owner(floor=20))
        run_job([runtime])
        assert runtime.node.models[0].fitted.meta["categories"] == [["east"]]

    @pytest.mark.parametrize("config", [PAPER_CONFIG, OnocConfig(decoder="convolutional")], ids=["preset", "setting"])
    def test_server_cannot_train_decoder_on_samples(self, config):
        with pytest.raises(UserError, match=r"fit --preset paper`, or passes `Owner\(allow_paper_decoder=True\)`"):
            run_job([create_runtime("node", load_digit_images(0), 0)], config=config)

    def test_paper_decoder_that_owner_fitted_joins_training_job(self):
        runtime = create_runtime("node", load_digit_images(0), 0)
        runtime.node.fit(PAPER_CONFIG)
        assert run_job([runtime], load_digit_images(0, slice(1)), PAPER_CONFIG).labels.tolist() == [0]


@covers_options("floor", "grain")
class TestRefits:
    @pytest.fixture(params=[False, True], ids=["named", "replace_models"])
    def runtime(self, request, tmp_path):
        identity = NodeIdentity("node", Store(tmp_path))
        return NodeRuntime(identity, OnocNode(identity, lambda: (ROWS, 0), replace_models=request.param))

    def test_other_seed_gives_same_model(self, runtime):
        expected = run_job([runtime], ROWS, SUBSPACE_CONFIG).errors
        errors = run_job([runtime], ROWS, OnocConfig(decoder="subspace", seed=7)).errors
        np.testing.assert_array_equal(errors, expected)

    @pytest.mark.parametrize("purpose", [TRAIN_PURPOSE, "predict"])
    def test_other_settings_are_refused(self, runtime, purpose):
        run_job([runtime], config=SUBSPACE_CONFIG)
        start_job(runtime, purpose)
        request = TrainRequest(config=OnocConfig(decoder="subspace", centroids=2), nodes=["node"])
        with pytest.raises(UserError, match="--overwrite"):
            send_request(runtime, request, NodeMetadata)

    def test_training_does_not_reset_budget(self, runtime):
        run_job([runtime], ROWS)
        run_job([runtime], ROWS[:1])
        assert get_spent_probes(runtime) == len(ROWS) + 1


@covers_options("small_classes")
class TestSmallClasses:
    def train_without_training_handshake(self, owner):
        identity = NodeIdentity("node")
        OnocNode(identity, lambda: (ROWS, 0)).fit()
        runtime = create_runtime("node", generate_blobs(1, 9), 1, owner, identity)
        start_job(runtime)
        return send_request(runtime, TrainRequest(config=OnocConfig(), nodes=["node"]), NodeMetadata)

    def test_refusal_names_flag_and_argument(self):
        with pytest.raises(UserError, match=r'--small-classes keep or `Owner\(small_classes="keep"\)`'):
            self.train_without_training_handshake(Owner(floor=10))

    @pytest.mark.parametrize(("policy", "expected"), [("skip", {0}), ("keep", {0, 1})])
    def test_policy_applies_in_any_job(self, policy, expected):
        metadata = self.train_without_training_handshake(Owner(floor=10, small_classes=policy))
        assert dict(metadata.classes).keys() == expected

    def test_misspelled_policy_is_rejected(self):
        with pytest.raises(UserError, match="`small_classes` must be"):
            Owner(small_classes="refuze")


@covers_options("encoder", "reference", "decoder", "distortion", "device", "autoencoder")
class TestComponents:
    @pytest.mark.parametrize("decoder", ["auto", "subspace", "mixture"])
    def test_every_decoder_sees_only_encoders_columns(self, decoder):
        runtime = create_runtime("node", ROWS, 0, Owner(encoder=lambda rows: rows[:, :3]))
        errors = run_job([runtime], np.array([[6, 0, 0, 0], [6, 0, 0, 9.0]]), OnocConfig(decoder=decoder)).errors
        np.testing.assert_allclose(errors[0], errors[1], rtol=1e-5)

    @pytest.mark.parametrize(
        ("options", "decoder", "message"),
        [
            ({"encoder": np.asarray}, "convolutional", "takes only scattered images"),
            ({"encoder": np.asarray}, "kernel", "needs a public reference table"),
            ({"reference": ROWS}, "convolutional", "takes only scattered images"),
            ({"decoder": SubspaceDecoder(1)}, "mixture", "requires decoder=subspace"),
            ({"decoder": SubspaceDecoder(1)}, "kernel", "requires decoder=subspace"),
            ({"distortion": distortions.compute_l1_distortion}, "subspace", "requires the paper preset"),
            ({"autoencoder": build_linear_module}, "subspace", "requires decoder=auto"),
            ({"autoencoder": build_linear_module, "reference": ROWS}, "kernel", "requires decoder=auto"),
        ],
    )
    def test_setting_that_would_skip_component_is_refused(self, options, decoder, message):
        runtime = create_runtime("node", ROWS, 0, Owner(allow_paper_decoder=True, **options))
        with pytest.raises(UserError, match=message):
            run_job([runtime], config=OnocConfig(decoder=decoder))

    def test_encrypted_request_does_not_skip_custom_decoder(self):
        runtime = create_trained_runtime(Owner(decoder=SubspaceDecoder(1)))
        with pytest.raises(UserError, match="cannot score encrypted probes"):
            send_request(runtime, create_rounded_request(), EncryptedQueryReply)

    def test_encrypted_request_does_not_skip_autoencoder(self):
        runtime = create_runtime("node", ROWS, 0, Owner(autoencoder=build_linear_module))
        run_job([runtime], config=OnocConfig(max_epochs=1, balance=False))
        with pytest.raises(UserError, match="cannot score encrypted probes"):
            send_request(runtime, create_rounded_request(), EncryptedQueryReply)

    def test_peers_metadata_does_not_replace_reference(self):
        server = ServerAsPeer(create_trained_runtime(Owner(reference=ROWS), lambda: (ROWS[:2], 0)))
        server.metadata["node"] = server.metadata["node"].model_copy(update={"component_fingerprints": {}})
        with pytest.raises(UserError, match="the nodes' encoder is the default and the local one is reference"):
            server.send_step(0)

    @pytest.mark.parametrize(
        "option", [option.name for option in fields(Owner) if option.name not in ("decoder", "distortion")]
    )
    def test_no_public_setting_sets_option(self, option):
        """`decoder` and `distortion` are also settings, which select among the built-in components."""
        with pytest.raises(UserError, match=option.replace("_", ".")):
            OnocConfig.parse({option: "cuda"})


@covers_options("epsilon", "delta")
class TestEpsilon:
    """`tests/onoc/node/test_private_training.py` tests what a private node stores, sends and spends."""

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            *(({"epsilon": epsilon}, "`epsilon` must be a number") for epsilon in (0, -1, math.inf, math.nan, "3")),
            *(({"epsilon": 3, "delta": delta}, "`delta` must be a number") for delta in (0, 0.5)),
            ({"delta": 1e-6}, "applies only with `epsilon`"),
            ({"epsilon": 3, "encoder": np.ravel}, "custom code in `encoder`"),
            ({"epsilon": 3, "quantizer": quantize}, "custom code in `quantizer`"),
            ({"epsilon": 3, "decoder": SubspaceDecoder(1)}, "custom code in `decoder`"),
            ({"epsilon": 3, "autoencoder": build_linear_module}, "custom code in `autoencoder`"),
        ],
    )
    def test_invalid_options_are_rejected(self, options, message):
        with pytest.raises(UserError, match=message):
            Owner(**options)

    @pytest.mark.parametrize(
        ("x", "settings"),
        [
            *((ROWS, {"decoder": decoder}) for decoder in ("auto", "mixture", "subspace", "convolutional")),
            (load_digit_images(0), {"preset": "paper"}),
            (load_digit_images(0), {"decoder": "mixture"}),
            (load_digit_images(0), {"whitening": "none"}),
            (load_digit_images(0), {"image_size": 8}),
        ],
    )
    def test_setting_without_private_model_is_refused_at_no_cost(self, x, settings):
        owner = Owner(reference=ROWS if x is ROWS else None, epsilon=50, allow_paper_decoder=True)
        runtime = create_runtime("node", x, 0, owner)
        with pytest.raises(UserError, match="With `epsilon`"):
            run_job([runtime], config=OnocConfig(**settings))
        assert runtime.identity.store.list_names("onoc-") == []

    def test_stored_model_without_privacy_is_not_served(self):
        identity = create_trained_runtime(Owner(reference=ROWS)).identity
        runtime = create_runtime("node", owner=Owner(reference=ROWS, epsilon=50), identity=identity)
        with pytest.raises(UserError, match="differential privacy default, not on"):
            run_job([runtime], ROWS, config=None)
        with pytest.raises(UserError, match="lost the job's state"):
            send_request(runtime, create_plaintext_request(), PlaintextQueryReply)
