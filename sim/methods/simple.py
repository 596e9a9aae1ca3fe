"""Defining a federated method by two functions that exchange named arrays. Such a method runs on every transport."""

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.protocol.messages import EmptyReply
from flower_base.protocol.serialization import ProtocolMessage
from flower_base.protocol.workflow import Job, JobSpec, Participants, Round
from flower_base.storage.audit_log import Disclosure
from flower_base.storage.store import Record
from sim.datasets.dataset import Indices, InputData, split_holdout, take_rows
from sim.method import Candidates, JobMethod, MethodMetadata, MethodVariant, PrivacyModel, get_node_name
from sim.methods.features import FeatureConfig, FeatureView, SharedFeatures, get_shared_features
from sim.methods.inputs import TargetTransform
from sim.partitions import get_default_split, partition_dataset, take_columns
from sim.registry import SIMPLE_PROTOCOL
from sim.spec import Outcome, RunSpec
from sim.user_code import translate_user_errors

Arrays = Mapping[str, Any]  # Numbers or numeric arrays, by name.
ServerGenerator = Generator[Arrays | Sequence[Arrays | None], list[Arrays], ArrayLike | Outcome]
"""Yields requests, receives replies, and returns the predictions."""


class _Context:
    """The attributes that the server and the nodes have in common."""

    def __init__(self, spec: RunSpec, config: FeatureConfig, by_column: bool) -> None:
        self.config: Any = config  # An instance of the user's subclass.
        self.nodes = spec.nodes or 0
        self._spec = spec
        self._by_column = by_column
        self._shared_features: SharedFeatures | None = None

    @cached_property
    def target(self) -> TargetTransform:
        """The conversion between labels and encoded targets."""
        return TargetTransform.from_dataset(self._spec.load_dataset())

    def _get_shared_features(self) -> SharedFeatures:
        if self._by_column:
            raise UserError("`features` is not available with `by_column=True`. Use `x` and `x_test`.")
        if self._shared_features is None:
            self._shared_features = get_shared_features(self._spec.load_dataset(), self.config)
        return self._shared_features


class Server(_Context):
    """The argument of a `server` function. It has no access to the training rows.

    Attributes
    ----------
    config : FeatureConfig
        The method's settings.
    nodes : int
        The number of nodes.
    validation : float or None
        Set this to a loss on the nodes' validation rows. A comparison selects the candidate with the lowest one.
    """

    validation: float | None = None

    @property
    def x_test(self) -> InputData | None:
        """The raw test rows, or None in a column split."""
        return None if self._by_column else self._spec.load_dataset().x_test

    @property
    def features(self) -> np.ndarray:
        """The features of the test rows. Not available in a column split."""
        return self._get_shared_features().test_features

    def _create_outcome(self, result: ArrayLike | Outcome, round_count: int) -> Outcome:
        """Validate and convert the return value `result` of the `server` function."""
        if not isinstance(result, Outcome):
            expected_shape = (len(self._spec.load_dataset().y_test), self.target.n_outputs)
            outputs = np.asarray(result, float)
            if outputs.shape != expected_shape or not (outputs < np.inf).all():  # A logit may be -inf.
                raise UserError(
                    f"`server` must return an array of shape {expected_shape} without NaN, with one row per test row "
                    f"and one column per class, but returned one of shape {outputs.shape}."
                )
            result = replace(self.target.create_outcome(self.target.decode(outputs)), rounds=round_count)
        if self.validation is not None:
            result.validation = float(self.validation)
        if self._shared_features:
            result.details["encoder"] = self._shared_features.description
        return result


class Party(_Context):
    """The first argument of a `node` function, which gives access to that node's partition.

    Attributes
    ----------
    config : FeatureConfig
        The method's settings.
    index : int
        The index of this node, from 0.
    state : dict
        Numbers or numeric arrays that persist between rounds, even if another process handles the next round.
    """

    def __init__(self, spec: RunSpec, config: FeatureConfig, by_column: bool, index: int) -> None:
        super().__init__(spec, config, by_column)
        self.index = index
        self.state: dict[str, Any] = {}

    @cached_property
    def _partition(self) -> Indices:
        return _partition_data(self._spec, self.config, self._by_column)[self.index]

    @cached_property
    def x(self) -> InputData:
        """This node's raw training rows or columns."""
        take = take_columns if self._by_column else take_rows
        return take(self._spec.load_dataset().x_train, self._partition)

    @cached_property
    def x_test(self) -> InputData | None:
        """This node's columns of the test rows, or None in a row split."""
        return take_columns(self._spec.load_dataset().x_test, self._partition) if self._by_column else None

    @cached_property
    def y(self) -> np.ndarray:
        """The targets of this node's rows: class indices from 0, or standardized values."""
        y = self._spec.load_dataset().y_train
        return self.target.encode(y if self._by_column else y[self._partition])

    @property
    def features(self) -> FeatureView:
        """The features of this node's rows. Index the view to get an array. Not available in a column split."""
        return FeatureView(self._get_shared_features(), self._partition)

    def hold_out(self, share: float) -> tuple[Indices, Indices]:
        """Return the training and validation indices for the validation fraction `share`. They match FedAvg's."""
        return split_holdout(self.y, share, self.config.seed, stratify=self.target.classes is not None)


class ArraysRequest(ProtocolMessage):
    """What the `server` function yielded for one node. `round_number` identifies a repeated request."""

    round_number: int
    arrays: dict[str, np.ndarray]


class ArraysReply(ProtocolMessage):
    """What the `node` function returned."""

    arrays: dict[str, np.ndarray]


@dataclass
class _SimpleNode:
    """Adapts a `node` function to the `Node` protocol."""

    party: Party
    node_function: Callable[[Party, Arrays], Arrays]
    disclosure: str
    cached_round: int | None = None
    cached_reply: ArraysReply | None = None

    method = SIMPLE_PROTOCOL
    request_types: tuple[type[ProtocolMessage], ...] = (ArraysRequest,)

    def start_job(self, nonce: bytes, purpose: str) -> EmptyReply:
        self.party.state = {}
        self.cached_reply = None
        return EmptyReply()

    def handle_request(self, request: ArraysRequest) -> ArraysReply:
        if self.cached_reply and self.cached_round == request.round_number:
            return self.cached_reply
        with translate_user_errors(f"Node {self.party.index}"):
            reply = ArraysReply(arrays=_to_arrays(self.node_function(self.party, request.arrays), "A node's reply"))
        # A stateless node can safely recompute its reply, which may be large, so only a stateful node caches it.
        self.cached_reply = reply if self.party.state else None
        self.cached_round = request.round_number
        return reply

    def describe_disclosure(self, request: ProtocolMessage, reply: ProtocolMessage) -> Disclosure:
        return Disclosure(description=self.disclosure)

    def get_state(self) -> Record:
        groups = {"state": _to_arrays(self.party.state, "`party.state`")}
        if self.cached_reply:
            groups["reply"] = self.cached_reply.arrays
        arrays = {f"{group}.{key}": array for group in groups for key, array in groups[group].items()}
        shapes = {group: {key: array.shape for key, array in groups[group].items()} for group in groups}
        return Record({"cached_round": self.cached_round, "shapes": shapes}, arrays)

    def set_state(self, state: Record) -> None:
        groups = {
            group: {key: state.arrays[f"{group}.{key}"].reshape(shape).copy() for key, shape in shapes.items()}
            for group, shapes in state.meta["shapes"].items()
        }
        self.party.state = groups["state"]
        self.cached_reply = ArraysReply(arrays=groups["reply"]) if "reply" in groups else None
        self.cached_round = state.meta["cached_round"]


def simple_method(
    title: str,
    disclosure: str,
    server: Callable[[Server], ServerGenerator],
    node: Callable[[Party, Arrays], Arrays],
    config: type[FeatureConfig] = FeatureConfig,
    candidates: Candidates = ({},),
    by_column: bool = False,
    name: str = SIMPLE_PROTOCOL,
    privacy: PrivacyModel | None = None,
) -> JobMethod:
    """Create a method for `flower-sim run` and `flower-sim compare`.

    Parameters
    ----------
    title : str
        The method's name in a report.
    disclosure : str
        A description of the data that a node sends, for a report.
    server : generator function
        Takes a `Server`. For each round, it yields one request for all nodes, or a list with a request or None for each
        node, and receives the list of replies. It returns the test logits as (rows, classes), the standardized test
        values as (rows, 1), or an `Outcome`.
    node : callable
        Takes a `Party` and a request, and returns a reply. Both are dicts of numbers or numeric arrays.
    config : subclass of FeatureConfig, default=FeatureConfig
        The method's settings.
    candidates : sequence of dict, or callable, default=({},)
        The settings that a comparison tries, or a function of the `Dataset` that returns them.
    by_column : bool, default=False
        Whether each node has some of the columns and all labels, rather than some of the rows.
    name : str, optional
        The method's name in `sim.registry`, if it is listed there.
    privacy : PrivacyModel, optional
        Declares that the method is differentially private at the fields `epsilon` and `delta` of `config`.

    Returns
    -------
    JobMethod
        The method. Assign it to a module-level variable, and refer to it as module:name.

    Raises
    ------
    UserError
        If `server` is not a generator function, or `config` is not a subclass of `FeatureConfig`.
    """
    if not inspect.isgeneratorfunction(server):
        raise UserError(f"The `server` of {title} must be a generator function. Write `replies = yield request`.")
    if not issubclass(config, FeatureConfig):
        raise UserError(f"The `config` of {title} must be a subclass of FeatureConfig, but is {config.__name__}.")

    def prepare(spec: RunSpec) -> tuple[FeatureConfig, int]:
        if spec.model or (spec.split and (spec.split == "column") != by_column):
            axis = "column" if by_column else "row"
            raise UserError(f"{title} splits by {axis} and takes no model. Remove --split and --model.")
        settings = config.parse(spec.settings)
        return settings, len(_partition_data(spec, settings, by_column))

    def create_job_spec(spec: RunSpec) -> JobSpec[Outcome]:
        context = Server(spec, config.parse(spec.settings), by_column)
        return JobSpec(SIMPLE_PROTOCOL, EmptyReply, partial(_run_server, server, context), context.nodes)

    def create_node(spec: RunSpec, index: int, identity: NodeIdentity) -> _SimpleNode:
        return _SimpleNode(Party(spec, config.parse(spec.settings), by_column, index), node, disclosure)

    variants = {name: MethodVariant(title, disclosure, config, candidates=candidates, privacy=privacy)}
    metadata = MethodMetadata(title, config, {}, variants) if by_column else MethodMetadata(title, config, variants)
    return JobMethod(metadata, prepare, create_job_spec, create_node, SIMPLE_PROTOCOL)


def _partition_data(spec: RunSpec, config: FeatureConfig, by_column: bool) -> list[Indices]:
    split = "column" if by_column else spec.split or get_default_split(spec.load_dataset())
    return partition_dataset(spec.load_dataset(), split, spec.nodes, seed=config.seed)


def _run_server(
    server: Callable[[Server], ServerGenerator], context: Server, participants: Participants[EmptyReply]
) -> Job[Outcome]:
    generator = server(context)
    round_count = 0
    replies: Any = None
    while True:
        with translate_user_errors("The server"):
            try:
                yielded = generator.send(replies)
            except StopIteration as stop:
                return context._create_outcome(stop.value, round_count)
        replies = None  # Frees this round's replies before the next ones arrive.
        arrays_by_node = yielded if isinstance(yielded, list | tuple) else [yielded or {}] * context.nodes
        if len(arrays_by_node) != context.nodes:
            raise UserError(f"`server` must yield {context.nodes} requests, one per node, not {len(arrays_by_node)}.")
        requests = {
            get_node_name(index): ArraysRequest(round_number=round_count + 1, arrays=_to_arrays(arrays, "A request"))
            for index, arrays in enumerate(arrays_by_node)
            if arrays is not None
        }
        next_round = Round(requests, ArraysReply, "train", activity="Training", progress=(round_count, None))
        results = (yield next_round).require_all("Some nodes did not reply:")
        replies = [results.pop(name).arrays for name in requests]
        round_count += 1


def _to_arrays(values: object, subject: str) -> dict[str, np.ndarray]:
    if isinstance(values, Mapping):
        arrays = {str(key): np.asarray(value) for key, value in values.items()}
        if all(array.dtype.kind in "biuf" for array in arrays.values()):
            return arrays
    raise UserError(f"{subject} must be a dict of numbers or numeric arrays. Convert its values.")
