"""scikit-learn estimators that run the whole protocol, with every node in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from flower_base.errors import UserError
from flower_base.files.labels import Task
from flower_base.node.identity import NodeIdentity, create_seeded_identity
from flower_base.node.runtime import NodeRuntime
from flower_base.storage.store import Store
from flower_base.transport.local import run_local_job
from flower_dmlp.column_groups import ColumnGroups, assign_node_names, partition_columns, resolve_column_groups
from flower_dmlp.config import DmlpConfig
from flower_dmlp.inference.label_holder_record import add_label_holder_metadata
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.owner import SINGLE_OWNER_POLICY, CustomModule, LayerWidths, Owner
from flower_dmlp.prediction import Prediction
from flower_dmlp.rows import Rows, TableLike
from flower_dmlp.server.coordinator import Coordinator
from flower_dmlp.server.predictor import create_prediction_spec
from flower_dmlp.server.records import TrainingRecord


@dataclass(eq=False, repr=False)
class _BaseDmlpEstimator(BaseEstimator):
    n_nodes: int = 2
    groups: ColumnGroups | None = None
    hidden: LayerWidths | Mapping[str, LayerWidths] | None = None
    modules: Mapping[str, CustomModule] | None = None
    random_state: int | np.random.RandomState | None = 0
    # The settings of `DmlpConfig`. None selects the preset's value.
    preset: str = "default"
    topology: str | None = None
    gossip: bool | None = None
    max_rounds: int | None = None
    overlap_ratio: float | None = None
    hidden_units: int | None = None
    hidden_layers: int | None = None
    activation: str | None = None
    loss: str | None = None
    joint_units: int | None = None
    learning_rate: float | None = None
    local_steps: int | None = None
    batch_size: int | None = None
    weight_decay: float | None = None
    sparsity: float | None = None
    validation_fraction: float | None = None
    patience: int | None = None
    refit: bool | None = None
    tolerance: float | None = None
    vector_bits: int | None = None
    label_holder: str | None = field(default=None, kw_only=True)
    score_noise: float = field(default=Owner.score_noise, kw_only=True)
    keep: Sequence[str] = field(default=(), kw_only=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "training_")

    def _fit(self, X: TableLike, y: np.ndarray, task: Task, sample_weight: ArrayLike | None) -> Self:
        if self.__sklearn_is_fitted__():
            del self.training_  # A failed fit must not leave the previous model in place.
        config = self._create_config()
        has_mixed_types = isinstance(X, pd.DataFrame) and not all(map(pd.api.types.is_numeric_dtype, X.dtypes))
        self._table_columns = list(pd.DataFrame(X).columns) if has_mixed_types else None
        X = self._validate_features(X, reset=True)
        check_consistent_length(X, y)
        if sample_weight is not None:
            sample_weight = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
        self.groups_ = self._resolve_groups(config)
        self._check_node_options()

        self._stores: dict[str, dict[str, bytes]] = {name: {} for name in self.groups_}
        nodes = [
            self._create_node(name, config, Store(records), X, y, task, sample_weight)
            for name, records in self._stores.items()
        ]
        training = run_local_job(Coordinator(config, list(self.groups_)).create_job_spec(), nodes)
        if self.label_holder:
            identity = NodeIdentity(self.label_holder, Store(self._stores[self.label_holder]))
            training = add_label_holder_metadata(training, identity)
        self.n_iter_ = training.rounds
        self.best_round_ = training.best_round
        self.history_ = training.history
        self.contributions_ = training.contributions
        self.training_: TrainingRecord = training
        return self

    def _predict(self, X: TableLike) -> Prediction:
        check_is_fitted(self)
        X = self._validate_features(X, reset=False)
        # Nodes may write to their stores, so they get copies: predicting must not change the estimator.
        nodes = [
            self._create_node(name, self.training_.config, Store(dict(records)), X)
            for name, records in self._stores.items()
        ]
        return run_local_job(create_prediction_spec(self.training_), nodes)

    def _create_config(self) -> DmlpConfig:
        if isinstance(self.random_state, Integral):
            seed = int(self.random_state)
        else:
            seed = int(check_random_state(self.random_state).randint(2**31))
        parameters = self.get_params(deep=False)
        settings = {name: parameters[name] for name in DmlpConfig.model_fields if parameters.get(name) is not None}
        return DmlpConfig.parse(settings | {"seed": seed})

    def _validate_features(self, X: TableLike, *, reset: bool) -> TableLike:
        """Return numeric data as an array or a CSR matrix, and a table with text or dates as a DataFrame."""
        if self._table_columns is not None:
            validate_data(self, X, reset=reset, skip_check_array=True)
            return pd.DataFrame(X).set_axis(self._table_columns, axis=1)
        min_samples = 2 if reset else 1
        return validate_data(
            self, X, reset=reset, accept_sparse="csr", ensure_all_finite="allow-nan", ensure_min_samples=min_samples
        )

    def _resolve_groups(self, config: DmlpConfig) -> dict[str, np.ndarray]:
        column_count = self.n_features_in_
        if self.groups is not None:
            return resolve_column_groups(self.groups, getattr(self, "feature_names_in_", []), column_count)
        if not isinstance(self.n_nodes, Integral) or self.n_nodes < 1:
            raise UserError(f"`n_nodes` must be an integer of at least 1, but is {self.n_nodes!r}.")
        node_count = self.n_nodes if config.overlap_ratio else min(self.n_nodes, column_count)
        return assign_node_names(partition_columns(column_count, node_count, config.overlap_ratio, config.seed))

    def _check_node_options(self) -> None:
        """Validate `modules`, `hidden` and `label_holder` against the node names in `groups_`."""
        if not isinstance(self.modules, Mapping | None):
            raise UserError(f"`modules` must be a dict by node, such as {{{min(self.groups_)!r}: module}}.")
        names = [self.label_holder] if self.label_holder else []
        names += self.modules or ()
        if isinstance(self.hidden, Mapping):
            names += self.hidden
        if unknown := [name for name in names if name not in self.groups_]:
            raise UserError(f"There are no nodes named {unknown}. Choose from {list(self.groups_)}.")
        if self.label_holder and self.hidden is not None:
            raise UserError("`hidden` has no effect with `label_holder`, where nodes derive their layers. Omit it.")

    def _create_node(
        self,
        name: str,
        config: DmlpConfig,
        store: Store,
        X: Any,
        y: np.ndarray | None = None,
        task: Task | None = None,
        weights: ArrayLike | None = None,
    ) -> NodeRuntime:
        """Return the node `name`, which receives only its own group's columns of `X`."""
        columns = self.groups_[name]

        def load_rows(*_: object) -> Rows:
            # Unlike indexing, `take` leaves an array's rows contiguous.
            x = X.take(columns, axis=1) if hasattr(X, "take") else X[:, columns]
            return Rows(x, y, weights=weights) if self.label_holder in (None, name) else Rows(x)

        module = (self.modules or {}).get(name)
        hidden = None
        if isinstance(self.hidden, Mapping):
            hidden = self.hidden.get(name)
        elif module is None:  # Widths for all nodes apply only to those without a module.
            hidden = self.hidden
        owner = Owner(
            max_joint_units=config.joint_units,
            min_peers=0,
            task=task,
            hidden=hidden,
            module=module,
            score_noise=self.score_noise,
            keep=self.keep,
            **SINGLE_OWNER_POLICY,
        )
        identity = create_seeded_identity(name, config.seed, list(self.groups_).index(name), store)
        return NodeRuntime(identity, DmlpNode(identity, load_rows, load_rows, owner), redact_errors=False)


@dataclass(eq=False, repr=False)
class DmlpClassifier(ClassifierMixin, _BaseDmlpEstimator):
    """Consensus-based multi-layer perceptrons, one for each group of columns.

    X may be an array, a sparse matrix, or a DataFrame of numbers, text and dates, with missing values. Ctrl-C ends
    `fit` with the best model so far.

    Parameters
    ----------
    n_nodes : int, default 2
        Partition the columns at random among this many nodes, or give each node one if there are fewer columns.
    groups : dict or list, optional
        Each node's columns, by name or index: ``{"bank": ["age", "debt"], "shop": [...]}``. It replaces `n_nodes`.
        Columns in no group are not used.
    hidden : int, tuple of int or dict, optional
        The widths of the hidden layers, for all nodes or by node.
    modules : dict, optional
        By node, a ``torch.nn.Module`` or a function ``(n_inputs, n_outputs)`` that builds one.
    random_state : int, RandomState or None, default 0
        Seeds the partition, the matchings, the validation split and the initial weights.
    preset, topology, joint_units, max_rounds, ...
        The settings of `DmlpConfig`. None selects the preset's value.
    label_holder : str, optional
        The only node that has the labels. The others are then passive parties, and training uses the encrypted mode.
        The label holder's group may be empty.
    score_noise : float, default 0.05
        With `label_holder`, the relative noise on the passive parties' scores, as in `Owner`. 0 turns it off.
    keep : sequence of str, default ()
        As in `Owner`. In regression, ``["labels"]`` accepts targets that look like sentinels or typing errors.
    balanced : bool, default False
        Make `predict` weight all classes equally. The probabilities stay calibrated.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    groups_ : dict of str to ndarray
        Each node's column indices.
    n_iter_ : int
        The number of training rounds.
    best_round_ : int
        The round that the validation rows selected.
    history_ : list of dict
        The losses in each round.
    contributions_ : dict of str to Contribution
        For each node, the validation loss with and without it.
    training_ : TrainingRecord
        The server's complete record.
    """

    balanced: bool = False

    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train the nodes' models.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights.

        Returns
        -------
        self

        Raises
        ------
        UserError
            If a parameter is invalid, or names a node or a column that does not exist.
        """
        labels = np.asarray(validate_data(self, y=y))
        check_classification_targets(labels)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        return self._fit(X, class_indices, "classification", sample_weight)

    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Return the class probabilities of `X`, of shape (n_samples, n_classes)."""
        return self._predict(X).values

    def predict(self, X: TableLike) -> np.ndarray:
        """Return the most probable class of each row of `X`, relative to the class priors if `balanced` is set."""
        class_indices = self._predict(X).labels(self.balanced)
        return np.asarray(self.classes_[class_indices])


@dataclass(eq=False, repr=False)
class DmlpRegressor(RegressorMixin, _BaseDmlpEstimator):
    """Consensus-based multi-layer perceptrons for a numeric target.

    It has the parameters and attributes of `DmlpClassifier`, apart from `balanced` and `classes_`.
    """

    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train the nodes' models, as `DmlpClassifier.fit` does, on numeric targets `y`."""
        targets = check_array(np.asarray(validate_data(self, y=y)), ensure_2d=False, dtype=np.float64, input_name="y")
        return self._fit(X, targets, "regression", sample_weight)

    def predict(self, X: TableLike) -> np.ndarray:
        """Return the predicted targets of `X`, of shape (n_samples,)."""
        return self._predict(X).values
