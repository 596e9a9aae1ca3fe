"""ON-OC as a scikit-learn classifier, which runs the real protocol in one process with one node per class."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.node.runtime import NodeRuntime
from flower_base.transport.local import run_local_job
from flower_onoc.config import OnocConfig
from flower_onoc.inference.prediction import Prediction
from flower_onoc.limits import DEFAULT_DELTA
from flower_onoc.messages import Label
from flower_onoc.node.handler import OnocNode
from flower_onoc.owner import EncoderLike, ModuleFactory, Owner, ReferenceLike
from flower_onoc.samples import Images, Samples, SamplesLike, Table, get_column_types, is_image_list, to_samples
from flower_onoc.server.coordinator import Coordinator, QueryMode


@dataclass(eq=False, repr=False)
class OnocClassifier(ClassifierMixin, BaseEstimator):
    """One node, one class: each class is modelled separately, and the lowest reconstruction error wins.

    `X` is a matrix, a DataFrame (which may have text, dates and missing values), a stack of images of shape (N, H, W)
    or (N, H, W, 3), or a list of images of mixed sizes. The caller owns all samples, so a class below the minimum
    cluster size is kept, with a logged warning.

    Parameters
    ----------
    preset : {"default", "paper"}, default="default"
        A named set of default settings.
    decoder, centroids, rank, image_size, scales, angles, colour, augment, balance : optional
        As in `OnocConfig`. None takes the value from `preset`.
    settings : mapping, optional
        Any other settings of `OnocConfig`.
    encoder, reference, autoencoder, grain, device, epsilon, delta : optional
        As in `Owner`. The noise of `epsilon` does not follow `random_state`, and each fit spends `epsilon` again.
    probes : {"open", "hidden", "rounded"}, default="open"
        How probes reach the nodes: as plaintext, encrypted, or quantized as for encryption but not encrypted, which
        gives the same errors much faster.
    random_state : int, RandomState or None, default=0
        Determines the public seed.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    config_ : OnocConfig
        The settings of the fitted models.
    """

    preset: str = "default"
    _: KW_ONLY
    decoder: str | None = None
    centroids: int | None = None
    rank: int | None = None
    image_size: int | None = None
    scales: int | None = None
    angles: int | None = None
    colour: str | None = None
    augment: bool | None = None
    balance: bool | None = None
    settings: Mapping[str, Any] | None = None
    encoder: EncoderLike | None = None
    reference: ReferenceLike | None = None
    autoencoder: ModuleFactory | None = None
    grain: int | None = None
    device: str = "cpu"
    epsilon: float | None = None
    delta: float = DEFAULT_DELTA
    probes: QueryMode = "open"
    random_state: int | np.random.RandomState | None = 0

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        return tags

    def fit(self, X: SamplesLike, y: ArrayLike) -> Self:
        """Fit one model per class.

        Parameters
        ----------
        X : array-like, DataFrame or list of images
            The training samples.
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        self
        """
        if y is None:
            raise ValueError("OnocClassifier requires y to be passed, but the target y is None")
        samples = self._validate_samples(X, reset=True)
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        check_consistent_length(samples, y)
        parameters = self.get_params(deep=False).items()
        overrides = {key: value for key, value in parameters if key in OnocConfig.model_fields and value is not None}
        seed = int(check_random_state(self.random_state).randint(2**31))
        self.config_ = OnocConfig.parse({"seed": seed, **(self.settings or {}), **overrides})
        self.owner_ = Owner(
            self.encoder,
            self.reference,
            grain=self.grain,
            device=self.device,
            small_classes="keep",
            max_probes=math.inf,
            allow_paper_decoder=True,
            autoencoder=self.autoencoder,
            epsilon=self.epsilon,
            delta=self.delta,
        )
        classes, class_indices = np.unique(y, return_inverse=True)
        samples_by_node = {index: samples[np.flatnonzero(class_indices == index)] for index in range(len(classes))}
        self.identities_ = self._train_nodes(samples_by_node)
        self.classes_ = classes
        return self

    def fit_class(self, X: SamplesLike, label: Label) -> Self:
        """Add a class, or refit one, without changing the other models.

        Parameters
        ----------
        X : array-like, DataFrame or list of images
            All samples of the class.
        label : int, float or str
            The class label.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        new_node_id = max(self._get_node_ids()) + 1
        identities = dict(zip(self.classes_.tolist(), self.identities_, strict=True))
        (identities[label],) = self._train_nodes({new_node_id: self._validate_samples(X, reset=False)})
        labels = sorted(identities)
        self.classes_ = np.array(labels)
        self.identities_ = [identities[class_label] for class_label in labels]
        return self

    def remove_class(self, label: Label) -> Self:
        """Remove a class, without changing the other models.

        Parameters
        ----------
        label : int, float or str
            The class label.

        Returns
        -------
        self

        Raises
        ------
        UserError
            If `label` is not a class, or is the only class.
        """
        check_is_fitted(self)
        if label not in self.classes_ or len(self.classes_) == 1:
            raise UserError(
                f"Cannot remove {label!r}: `label` must be one of {self.classes_.tolist()}, and one class must remain."
            )
        is_retained = self.classes_ != label
        self.identities_ = [self.identities_[index] for index in np.flatnonzero(is_retained)]
        self.classes_ = self.classes_[is_retained]
        return self

    def vote(
        self, X: SamplesLike, reject: float | None = None, labelled: tuple[SamplesLike, ArrayLike] | None = None
    ) -> Prediction:
        """Classify probes, and return the full result.

        Parameters
        ----------
        X : array-like, DataFrame or list of images
            The probes.
        reject : float, optional
            The approximate false-rejection rate at which to mark probes that no class recognizes as unknown.
        labelled : tuple of (probes, labels), optional
            Data on which to calibrate the probabilities.

        Returns
        -------
        Prediction
            The errors, ranks, probabilities and rejections, with classes in the order of `classes_`.
        """
        check_is_fitted(self)
        coordinator = Coordinator(
            nodes=[identity.name for identity in self.identities_],
            labelled=self._validate_calibration_data(*labelled) if labelled else None,
            probes=self._validate_samples(X, reset=False),
            reject=reject,
            allow_gaps=True,
            allow_drift=True,
            query_mode=self.probes,
            owner=self.owner_,
        )
        runtimes = [self._create_runtime(identity) for identity in self.identities_]
        prediction = run_local_job(coordinator.create_job_spec(), runtimes)
        order = np.searchsorted(prediction.classes, self._get_node_ids())
        errors = prediction.errors[:, order]
        probabilities = prediction.probabilities[:, order]
        return replace(prediction, classes=self.classes_, errors=errors, probabilities=probabilities)

    def predict(self, X: SamplesLike) -> np.ndarray:
        """Return the class with the lowest error for each probe in `X`, with shape (n_samples,)."""
        return self.vote(X).labels

    def predict_proba(self, X: SamplesLike) -> np.ndarray:
        """Return the softmax of the negated errors of `X`, with shape (n_samples, n_classes)."""
        return self.vote(X).probabilities

    def reconstruction_error(self, X: SamplesLike) -> np.ndarray:
        """Return the nodes' errors for `X`, with shape (n_samples, n_classes). A lower error is a better match."""
        return self.vote(X).errors

    def _get_node_ids(self) -> list[int]:
        """Return the id of each class's node. A node uses its id as its label, so `classes_` can have any type."""
        return [int(identity.name) for identity in self.identities_]

    def _create_runtime(self, identity: NodeIdentity, samples: Samples | None = None) -> NodeRuntime:
        load_data = None if samples is None else lambda: (samples, int(identity.name))
        return NodeRuntime(identity, OnocNode(identity, load_data, self.owner_), redact_errors=False)

    def _train_nodes(self, samples_by_node: dict[int, Samples]) -> list[NodeIdentity]:
        """Train a new node for each id, and return the identities, whose stores contain the models."""
        runtimes = [
            self._create_runtime(NodeIdentity(str(node_id), seed=node_id), samples)
            for node_id, samples in samples_by_node.items()
        ]
        run_local_job(Coordinator(self.config_, len(runtimes)).create_job_spec(), runtimes)
        return [runtime.identity for runtime in runtimes]

    def _validate_calibration_data(self, X: SamplesLike, y: Any) -> tuple[Samples, list[int]]:
        """Return the probes `X`, and the node id of each label in `y`."""
        node_ids = dict(zip(self.classes_.tolist(), self._get_node_ids(), strict=True))
        if unknown_labels := set(np.asarray(y).tolist()) - set(node_ids):
            raise UserError(f"The calibration label {unknown_labels.pop()!r} is not a class. Remove those probes.")
        return self._validate_samples(X, reset=False), [node_ids[label] for label in y]

    def _validate_samples(self, X: Any, *, reset: bool) -> Samples:
        """Convert `X`. With `reset`, record its format. Otherwise, check it against the recorded format."""
        samples: Samples
        if hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)
            samples = Table.from_array_like(X, None if reset else self.columns_)
        elif is_image_list(X) or getattr(X, "ndim", 0) > 2:
            samples = self._validate_images(X, reset=reset)
        else:
            X = validate_data(self, X, reset=reset, dtype=np.float64, ensure_all_finite="allow-nan")
            if not reset and hasattr(self, "feature_names_in_"):
                import pandas as pd

                X = pd.DataFrame(X, columns=self.feature_names_in_)
            samples = to_samples(X, None if reset else self.columns_)
        if not len(samples):
            raise UserError("`X` has no samples. Pass at least one.")
        if reset:
            self.columns_: dict[str, str] | None = get_column_types(samples)
        return samples

    def _validate_images(self, X: Any, *, reset: bool) -> Images:
        """Convert `X`, and rescale it if the training images had a non-standard pixel range."""
        is_list = isinstance(X, list | tuple)
        stacks = [np.asarray(image)[None] for image in X] if is_list else [np.asarray(X)]
        if reset:
            # One image can decide the range, so differential privacy excludes it.
            self.pixel_range_ = _find_nonstandard_pixel_range(stacks) if self.epsilon is None else None
        if pixel_range := getattr(self, "pixel_range_", None):  # Undefined after a fit on a table.
            low, high = pixel_range
            stacks = [((stack - low) / (high - low)).clip(0, 1) for stack in stacks]
        return Images.from_arrays([stack[0] for stack in stacks] if is_list else stacks[0])


def _find_nonstandard_pixel_range(stacks: list[np.ndarray]) -> tuple[float, float] | None:
    """Return the pixel range, extended to include 0, or None for integers in [0, 255] and floats in [0, 1]."""
    low = float(np.min([stack.min(initial=0) for stack in stacks]))
    high = float(np.max([stack.max(initial=0) for stack in stacks]))
    max_float = max((stack.max(initial=0) for stack in stacks if stack.dtype.kind not in "iu"), default=0)
    return None if low == 0 and high <= 255 and max_float <= 1 else (low, high)
