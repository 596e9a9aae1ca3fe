"""The node's side of ON-OC's protocol: the handshake, request dispatch, changes to the store, and the audit's text."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, get_args

from flower_base.crypto.secure_channel import SecureChannel
from flower_base.errors import RemoteSafeError
from flower_base.files.dicom import merge_dicom_scales
from flower_base.files.schema import Schema, merge_schemas
from flower_base.node.dataset_adapters import to_samples_and_labels
from flower_base.node.identity import NodeIdentity
from flower_base.protocol.messages import SERVE_PURPOSE
from flower_base.protocol.progress import ProgressCallback, ProgressEvent
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.storage.audit_log import SERVER_PEER, Disclosure
from flower_base.storage.query_budget import QueryBudget
from flower_base.storage.store import Record, suppress_read_only_errors
from flower_onoc.config import OnocConfig
from flower_onoc.encoders.basic import clear_feature_cache
from flower_onoc.limits import PROBE_BUDGET
from flower_onoc.messages import (
    METHOD,
    PRIVACY_KEY,
    TRAIN_PURPOSE,
    EncryptedQueryRequest,
    EvaluateReply,
    EvaluateRequest,
    Label,
    NodeMetadata,
    PlaintextQueryReply,
    PlaintextQueryRequest,
    PrivacyMetadata,
    ProbeUsage,
    TrainRequest,
    uses_scattering,
)
from flower_onoc.node.components import get_component_fingerprints
from flower_onoc.node.model_index import FIT_LOCK, ModelIndex, get_class_key, load_current_index, load_version
from flower_onoc.node.model_records import ClassModel, are_private, compute_feature_scale, get_stored_whitening
from flower_onoc.node.privacy_ledger import PrivacyLedger
from flower_onoc.node.private_training import PrivateTrainer, check_store_privacy, select_pending_classes
from flower_onoc.node.scoring import Scorer
from flower_onoc.node.training import TrainingData, fit_class_model
from flower_onoc.owner import Owner
from flower_onoc.samples import ColumnTypes, describe_columns

if TYPE_CHECKING:
    from flower_onoc.node.federated_evaluation import EvaluationState, Evaluator

OnocRequest = TrainRequest | PlaintextQueryRequest | EncryptedQueryRequest | EvaluateRequest


class OnocNode:
    """Serves the models in the store of `identity`, and fits the classes of `load_data` that have no model.

    `load_data` and `load_test` return `(x, y)`, where `y` is one label per sample or one for all. With
    `replace_models`, each training job replaces all models, as a simulation requires; see `_select_refit_config`.
    `model_id` selects a version to serve instead of the current one.
    """

    method = METHOD
    request_types: tuple[type[ProtocolMessage], ...] = get_args(OnocRequest)

    def __init__(
        self,
        identity: NodeIdentity,
        load_data: Callable[[], Any] | None = None,
        owner: Owner | None = None,
        *,
        load_test: Callable[[], Any] | None = None,
        replace_models: bool = False,
        model_id: str | None = None,
    ) -> None:
        self._identity = identity
        self._store = identity.store
        self._load_data = load_data
        self._owner = owner or Owner()
        self._load_test = load_test
        self._replace_models = replace_models
        self._model_id = model_id

        # The run state, which `get_state` saves.
        self._nonce = b""
        self._index: ModelIndex | None = None
        self._evaluation_state: EvaluationState | None = None

        # Caches, which any process can recompute.
        self._training_data: TrainingData | None = None
        self._scorer: Scorer | None = None
        self._evaluator: Evaluator | None = None

    @property
    def models(self) -> list[ClassModel]:
        """The models that the job started with or fitted, in the column order of this node's errors."""
        return self._get_scorer().models

    def start_job(self, nonce: bytes, purpose: str) -> NodeMetadata:
        self._nonce = nonce
        self._training_data = None
        self._evaluation_state = None
        self._evaluator = None
        index = load_version(self._store, self._model_id) if self._model_id else load_current_index(self._store)
        self._set_index(index)
        training_data = self._get_training_data() if purpose == TRAIN_PURPOSE and self._load_data else None
        whitening = get_stored_whitening(self.models)  # A job that replaces the models may keep their settings.
        if training_data and self._replace_models:
            self._discard_models(training_data)
        clear_feature_cache()  # A custom encoder may have changed since the last job.
        if purpose == SERVE_PURPOSE and self.models:
            self._get_scorer().load_pipeline()  # Otherwise the first request would wait for the imports.
        return self._create_metadata(training_data).model_copy(update={"whitening": whitening})

    def handle_request(self, request: OnocRequest) -> ProtocolMessage:
        match request:
            case TrainRequest():
                if self._load_data:
                    self._train(request)
                return self._create_metadata()
            case PlaintextQueryRequest() | EncryptedQueryRequest():
                with self._get_scorer().answer_queries([request]) as (reply,):
                    return reply
            case EvaluateRequest():
                return self._evaluate(request)

    def describe_disclosure(self, request: ProtocolMessage, reply: ProtocolMessage) -> Disclosure:
        # The descriptions are stored in audit logs, and must not change.
        if isinstance(reply, PlaintextQueryReply):
            disclosure = Disclosure(description="an error for each probe and class", row_count=len(reply.errors))
        elif isinstance(request, EncryptedQueryRequest):
            unit = "hidden probe" if request.plaintext is None else "code"
            disclosure = Disclosure(description=f"an error for each {unit} and class", row_count=request.probe_count)
        elif isinstance(reply, EvaluateReply):
            disclosure = _describe_evaluation(reply, self._owner)
        else:
            disclosure = Disclosure(description="its card")
        if not isinstance(request, TrainRequest) and (probe_count := self._get_scorer().last_charge):
            disclosure.spent = {PROBE_BUDGET.name: probe_count}
        disclosure.model_id = self._index.id if self._index else None
        if self._owner.epsilon is not None or are_private(self.models):
            disclosure.epsilon, disclosure.delta = PrivacyLedger.load(self._store).compute_spent()
        return disclosure

    def get_query_budget(self) -> QueryBudget:
        """Implement `QueryBudgetProvider`."""
        return self._get_scorer().budget

    def get_state(self) -> Record:
        index = self._index.model_dump(mode="json") if self._index else None
        arrays = self._evaluation_state.to_arrays() if self._evaluation_state else {}
        return Record({"index": index, "nonce": self._nonce.hex()}, arrays)

    def set_state(self, state: Record) -> None:
        self._nonce = bytes.fromhex(state.meta["nonce"])
        self._set_index(ModelIndex.model_validate(state.meta["index"]) if state.meta["index"] else None)
        self._evaluator = None
        self._evaluation_state = None
        if state.arrays:
            from flower_onoc.node.federated_evaluation import EvaluationState

            self._evaluation_state = EvaluationState.from_arrays(state.arrays)

    def fit(
        self, config: OnocConfig | None = None, *, overwrite: bool = False, on_progress: ProgressCallback | None = None
    ) -> list[Label]:
        """Fit the classes that have no model, or all classes with `overwrite`, and return their labels.

        `config` defaults to that of the stored models. A server cannot request `overwrite`, since each refit would
        expose new means of the same samples.
        """
        self._set_index(load_current_index(self._store))
        with self._lock_store(overwrite=overwrite):
            self._set_index(load_current_index(self._store))  # It may have changed before the lock was acquired.
            if config is None:
                config = self.models[0].config if self.models else OnocConfig()
            return self._fit_classes(config, overwrite=overwrite, on_progress=on_progress)

    def _train(self, request: TrainRequest) -> None:
        config = request.config
        initial_index = self._index or ModelIndex()
        has_new_classes = not self._get_training_data().class_keys <= set(initial_index.record_names)
        if has_new_classes and config.decoder == "convolutional" and not self._owner.allow_paper_decoder:
            raise RemoteSafeError(
                "The paper's decoder is fitted to the samples themselves, which `floor` and `grain` do not protect. "
                "To agree, the node's owner fits it with `flower-onoc fit --preset paper`, or passes "
                "`Owner(allow_paper_decoder=True)`."
            )
        with self._lock_store(overwrite=False):
            if self._replace_models and self._owner.epsilon is None:  # A private fit must not compare exact sizes.
                config = self._select_refit_config(config)
            else:
                current_index = load_current_index(self._store) or ModelIndex()
                if current_index.record_names != initial_index.record_names:
                    raise RemoteSafeError("The node's owner changed its models during the job. Run the job again.")
            self._fit_classes(config, trained_with=request.nodes)

    def _select_refit_config(self, requested: OnocConfig) -> OnocConfig:
        """Return the settings for a job that replaces the models.

        A class with the label, size and columns of a model on disk keeps that model's settings and seed, and so its
        clusters. Means over several clusterings of the same samples would disclose single samples.
        """
        index = load_current_index(self._store) if self._store.is_persistent else None
        data = self._get_training_data()
        sizes = {new.key: new.size for new in data.classes}
        for model in index.load_models(self._store) if index else []:
            if model.columns != data.columns or model.size != sizes.get(get_class_key(model.label)):
                continue
            if model.config.get_shared_settings() != requested.get_shared_settings():
                raise RemoteSafeError(
                    f"`{self._identity.name}` has fitted classes of the same labels and sizes with other settings, and "
                    "a second clustering would disclose more of their samples. To agree, its owner fits them with "
                    "`flower-onoc fit --overwrite`, deletes its store, or gives it another store-path."
                )
            return model.config
        return requested

    def _evaluate(self, request: EvaluateRequest) -> EvaluateReply:
        from flower_onoc.node.federated_evaluation import Evaluator, reply_to_peers  # Imports SEAL.

        self._identity.verify_peer_keys(request.peers, self._nonce)
        channel = SecureChannel(METHOD, self._identity.name, self._identity.key_pair, request.peers)
        scorer = self._get_scorer()
        with reply_to_peers(request, channel, scorer) as replies:
            if not self._load_test:
                return EvaluateReply(queries={}, replies=replies, is_complete=True)
            if not self._evaluator:
                if self._evaluation_state:  # Before an evaluator is cached with this request's metadata.
                    self._evaluation_state.check_request(request)
                self._evaluator = Evaluator(channel, request, scorer, self._load_test, self._evaluation_state)
            reply = self._evaluator.run_step(request, replies)
            self._evaluation_state = self._evaluator.state
            return reply

    def _create_metadata(self, training_data: TrainingData | None = None) -> NodeMetadata:
        """Describe the stored models, together with the classes that `training_data` will add."""
        if not self._index and not training_data:
            raise RemoteSafeError(
                f"`{self._identity.name}` has no model. Train it first, with `flower-onoc fit` or a training job, "
                "into the store that it serves."
            )
        models = self.models
        classes = {get_class_key(model.label): (model.label, model.size) for model in models}
        columns = models[0].columns if models else None
        if training_data:
            has_public_sizes = self._owner.epsilon is None
            for new in training_data.classes:
                classes.setdefault(new.key, (new.label, new.size if has_public_sizes else 1))
            columns = training_data.columns
        if models:
            self._check_stored_models(models, models[0].config, columns)
        stored_fingerprints = models[0].component_fingerprints if models else None
        fingerprints = get_component_fingerprints(self._owner, stored_fingerprints)
        is_private = PRIVACY_KEY in fingerprints
        return NodeMetadata(
            classes=[classes[key] for key in sorted(classes)],
            columns=columns,
            column_formats=_merge_column_formats(models, training_data),
            component_fingerprints=fingerprints,
            config=models[0].config if models else None,
            trained_with=self._index.trained_with if self._index else [],
            feature_scale=compute_feature_scale(models),
            has_test_data=self._load_test is not None,
            model_id=self._index.id if self._index else None,
            probe_usage=self._get_probe_usage(is_private),
            dicom_scale=merge_dicom_scales(model.dicom_scale for model in models),
            whitening=get_stored_whitening(models),
            privacy=self._get_privacy_metadata() if is_private else None,
            has_bounded_kernel=any(model.has_bounded_kernel for model in models),
        )

    def _get_privacy_metadata(self) -> PrivacyMetadata:
        epsilon, delta = PrivacyLedger.load(self._store).compute_spent()
        min_effective_size = min((model.effective_size for model in self.models), default=1)
        return PrivacyMetadata(epsilon=epsilon, delta=delta, min_effective_size=min_effective_size)

    def _get_probe_usage(self, is_private: bool) -> ProbeUsage | None:
        limit = self._owner.get_probe_limit(is_private)
        if limit == math.inf:
            return None
        return ProbeUsage(limit=int(limit), spent=self.get_query_budget().get_status().spent)

    @contextmanager
    def _lock_store(self, *, overwrite: bool) -> Iterator[None]:
        """Hold the lock for a fit. If there is nothing to fit, a read-only store is not an error."""
        class_keys = self._get_training_data().class_keys
        with ExitStack() as stack:
            if overwrite or not self._index or not class_keys <= set(self._index.record_names):
                stack.enter_context(self._store.acquire_lock(FIT_LOCK))
            else:
                stack.enter_context(suppress_read_only_errors())  # For an update of `trained_with`.
                with suppress_read_only_errors():
                    stack.enter_context(self._store.acquire_lock(FIT_LOCK))
            yield

    def _fit_classes(
        self,
        config: OnocConfig,
        *,
        overwrite: bool = False,
        on_progress: ProgressCallback | None = None,
        trained_with: list[str] | None = None,
    ) -> list[Label]:
        """Implement `fit`, and record the participants `trained_with` if they are given. The caller holds the lock."""
        data = self._get_training_data()
        check_store_privacy(self._store, self._owner)  # Another process may have fitted since the data was read.
        data.check_label_spelling(self.models)
        is_scattering = uses_scattering(data.columns, get_component_fingerprints(self._owner))
        config = config.resolve_whitening(is_scattering, get_stored_whitening(self.models))
        index = self._index.model_copy(deep=True) if self._index else ModelIndex()
        pending = [new for new in data.classes if overwrite or new.key not in index.record_names]
        pending = select_pending_classes(pending, self._store, self._owner, overwrite=overwrite)
        pending_keys = {new.key for new in pending}
        retained_models = [model for model in self.models if get_class_key(model.label) not in pending_keys]
        self._check_stored_models(retained_models, config, data.columns)
        data.check_column_names(retained_models)
        _merge_column_formats(retained_models, data)  # Raises an error if they conflict.

        fingerprints = retained_models[0].component_fingerprints if retained_models else None
        trainer = None
        if self._owner.epsilon is not None and pending:
            trainer = PrivateTrainer(self._store, config, self._owner, data, fingerprints)
        fitted_labels = []
        for completed_count, new in enumerate(pending):
            if on_progress:
                on_progress(ProgressEvent(activity="Fitting", progress=(completed_count, len(pending))))
            if trainer:
                model = trainer.fit(new)
            else:
                private_seed = self._identity.private_seed
                model = fit_class_model(new, data.column_formats, config, self._owner, private_seed, fingerprints)
            if model:
                index.stage_model(self._store, model)
                fitted_labels.append(new.label)
            else:
                index.record_names.pop(new.key, None)  # An old model may not match the new ones' settings.
        if trained_with is not None:
            index.trained_with = trained_with
        if index != self._index:
            index.commit(self._store)
        self._set_index(index)
        self._training_data = None
        # The other classes are kept, since their privacy is spent.
        if trainer and len(fitted_labels) < len(pending) and self._owner.small_classes != "skip":
            raise trainer.create_small_class_error(len(pending) - len(fitted_labels))
        return fitted_labels

    def _discard_models(self, training_data: TrainingData) -> None:
        """Ignore the stored models, so that training replaces them, unless that would delete a class from disk."""
        if are_private(self.models):
            raise RemoteSafeError(
                f"`{self._identity.name}` has private models, and replacing them would spend `epsilon` again. To keep "
                "them, give it a node-name, or pass `train=False`. For other data, give it another store-path."
            )
        if self._store.is_persistent and self._index and not set(self._index.record_names) <= training_data.class_keys:
            raise RemoteSafeError(
                f"`{self._identity.name}` has models of other classes, possibly from another app, which training would "
                "delete. Give it a separate store-path for each app, or delete its store."
            )
        self._set_index(None)

    def _check_stored_models(self, models: list[ClassModel], config: OnocConfig, columns: ColumnTypes | None) -> None:
        """Refuse `models` that were not fitted with `config`, `columns` and the owner's current components."""
        for model in models:
            fingerprints = model.component_fingerprints
            stored = model.config.get_shared_settings() | fingerprints
            requested = config.get_shared_settings() | get_component_fingerprints(self._owner, fingerprints)
            differences = [
                f"{key} {stored.get(key, 'default')}, not {requested.get(key, 'default')}"
                for key in stored | requested
                if stored.get(key) != requested.get(key)
            ]
            if model.columns != columns:
                differences.append(f"{describe_columns(model.columns)}, not {describe_columns(columns)}")
            if differences:
                raise RemoteSafeError(
                    f"The store of `{self._identity.name}` holds a model fitted with {'; '.join(differences)}. "
                    "Use the same values, or fit all its classes again with --overwrite or into a new store."
                )

    def _set_index(self, index: ModelIndex | None) -> None:
        self._index = index
        self._scorer = None

    def _get_scorer(self) -> Scorer:
        if self._scorer is None:
            index = self._index or ModelIndex()
            models = index.load_models(self._store)
            budget = QueryBudget(self._store, PROBE_BUDGET, self._owner.get_probe_limit(are_private(models)))
            self._scorer = Scorer(models, index.id, self._owner, budget, self._identity)
        return self._scorer

    def _get_training_data(self) -> TrainingData:
        if self._training_data is None:
            assert self._load_data
            check_store_privacy(self._store, self._owner)  # A handshake would disclose exact class sizes.
            x, y = to_samples_and_labels(self._load_data())
            self._training_data = TrainingData.from_samples(x, y, self._owner, self._identity.name)
        return self._training_data


def _merge_column_formats(models: list[ClassModel], training_data: TrainingData | None) -> Schema:
    schemas = {f"the class {model.label!r}": model.probe_schema for model in models}
    if training_data:
        schemas["the new rows"] = training_data.column_formats
    return merge_schemas(schemas)


def _describe_evaluation(reply: EvaluateReply, owner: Owner) -> Disclosure:
    recipients_by_content = {
        f"its test data, {'open' if owner.open_probes else 'encrypted'}": list(reply.queries),
        "errors for others' test data": list(reply.replies),
        "counts of test rows and of right answers": [SERVER_PEER] if reply.row_count else [],
    }
    description = "; ".join(content for content, recipients in recipients_by_content.items() if recipients)
    peers = sorted(set().union(*recipients_by_content.values()))
    return Disclosure(description=description or "nothing", peers=peers, row_count=reply.row_count)
