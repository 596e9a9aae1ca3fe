"""ON-OC on Flower's Message API: the strategy, and the handlers for a `ClientApp`."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from numpy.typing import ArrayLike

from flower_base.node.identity import NodeIdentity
from flower_base.protocol.workflow import Node
from flower_base.transport.base_strategy import BaseStrategy, reject_unused_options
from flower_base.transport.client_app import RuntimeFactory, add_handlers, create_runtime_factory
from flower_base.transport.message_api_strategy import JobStrategy
from flower_onoc.config import OnocConfig
from flower_onoc.inference.prediction import Prediction
from flower_onoc.messages import METHOD
from flower_onoc.owner import EncoderLike, Owner, ReferenceLike
from flower_onoc.samples import SamplesLike
from flower_onoc.server.coordinator import Coordinator

DataLoaderFn = Callable[[Context], Any]
OwnerSource = Owner | Callable[[Context], Owner] | None


@dataclass(eq=False, repr=False)
class BaseOnocStrategy(BaseStrategy[Prediction]):
    """The parameters that `OnocStrategy` and `OnocClassicStrategy` share."""

    config: OnocConfig | None = None
    nodes: int | Collection[str] = 2
    probes: SamplesLike | Iterator[SamplesLike] | None = None
    _: KW_ONLY
    labelled: tuple[SamplesLike, ArrayLike] | None = None
    reject: float | None = None
    allow_missing: bool = False
    allow_gaps: bool = False
    allow_drift: bool = False
    train: bool = True
    open_probes: bool = False
    encoder: EncoderLike | None = None
    reference: ReferenceLike | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.train:
            reject_unused_options("with `train=False`. Omit it", config=self.config is not None)
        if self.probes is None:
            reject_unused_options(
                "without `probes`. Pass it to `predict`",
                labelled=self.labelled is not None,
                reject=self.reject is not None,
                allow_gaps=self.allow_gaps,
                allow_drift=self.allow_drift,
            )
        if self.open_probes:
            _reject_encoder_options(self.encoder, self.reference, self.device)
        self.job_spec = Coordinator(
            config=(self.config or OnocConfig()) if self.train else None,
            nodes=self.nodes,
            probes=self.probes,
            labelled=self.labelled,
            reject=self.reject,
            allow_missing=self.allow_missing,
            allow_gaps=self.allow_gaps,
            allow_drift=self.allow_drift,
            query_mode="open" if self.open_probes else "hidden",
            owner=Owner(self.encoder, self.reference, device=self.device),
        ).create_job_spec()


def _reject_encoder_options(encoder: EncoderLike | None, reference: ReferenceLike | None, device: str | None) -> None:
    reject_unused_options(
        "with `open_probes=True`, since the nodes then encode the probes. Omit it",
        encoder=encoder is not None,
        reference=reference is not None,
        device=device not in (None, "cpu"),
    )


@dataclass(eq=False, repr=False)
class OnocStrategy(BaseOnocStrategy, JobStrategy[Prediction]):
    """One node, one class: federated classification with models that never leave their nodes.

    After Ullmann et al., "Information Bottleneck Classification in Extremely Distributed Systems" (Entropy 22(11),
    2020). Nodes train independently, in one round. The strategy aggregates no parameters: it collects one
    reconstruction error per probe (query sample) and class, and predicts the argmin.

    Parameters
    ----------
    config : OnocConfig, optional
        The public settings.
    nodes : int or collection of str, default=2
        The minimum number of nodes to wait for, or their exact names. With a count, every node that these nodes
        trained with is still required.
    probes : array-like, DataFrame, list of images, or an iterator of such batches, optional
        Samples to classify after training.
    labelled : tuple of (probes, labels), optional
        Data on which to calibrate the probabilities. The labels stay on the server.
    reject : float, optional
        The approximate false-rejection rate at which to mark probes that no node recognizes as unknown.
    allow_missing : bool, default=False
        Predict without the nodes that do not join or reply.
    allow_gaps : bool, default=False
        Classify a table even if a whole column is empty or has only new categories.
    allow_drift : bool, default=False
        Classify a table even if a column appears to have another unit, only zeros, or another column's values.
    train : bool, default=True
        If false, the nodes only use their stored models.
    open_probes : bool, default=False
        Send the probes as plaintext, which is much faster and works with every decoder. By default, the nodes receive
        only ciphertexts.
    encoder, reference, device : optional
        The same values as in the nodes' `Owner`. The server needs them to encode probes before it encrypts them.
    listen : str, optional
        `HOST:PORT` on which to accept direct connections, which are much faster than Flower's messages. A node
        connects if its node config has a `server-address` that reaches this port. During the job its SuperNode serves
        no other run, and mods see only the first message.
    timeout : float, default=3600
        Seconds to wait for a reply.
    join_timeout : float, default=120
        Seconds to wait for nodes to connect or reconnect.
    trust : mapping of str to str, optional
        The nodes' public keys in hexadecimal, by name. They replace the keys that were pinned on first use.
    on_round : callable, optional
        Called at the start of each round, with an object that has its `activity`, `progress` and `metrics`.
    on_result : callable, optional
        Called with the result as soon as it is available.
    on_metrics : callable, optional
        Called with a round's number and a dict of its metrics, after training and after federated evaluation.

    Attributes
    ----------
    result : Prediction
        The prediction for `probes`, once the job has finished.
    """

    def predict(
        self,
        grid: Grid,
        probes: SamplesLike | Iterator[SamplesLike],
        *,
        labelled: tuple[SamplesLike, ArrayLike] | None = None,
        reject: float | None = None,
        allow_missing: bool = False,
        allow_gaps: bool = False,
        allow_drift: bool = False,
        open_probes: bool | None = None,
        encoder: EncoderLike | None = None,
        reference: ReferenceLike | None = None,
        device: str | None = None,
        on_batch: Callable[[Prediction], None] | None = None,
    ) -> Prediction:
        """Classify `probes` with the nodes' stored models, in this run or a later one.

        Parameters
        ----------
        grid : Grid
            The grid of the `ServerApp`.
        probes, labelled, reject, allow_missing, allow_gaps, allow_drift
            As in the constructor.
        open_probes, encoder, reference, device : optional
            As in the constructor, whose values are the defaults.
        on_batch : callable, optional
            Called with the `Prediction` of each batch.

        Returns
        -------
        Prediction
            The prediction for all probes, or an empty one if `on_batch` is given.

        Raises
        ------
        UserError
            If an option or the probes are invalid, or a required node is missing or fails.
        """
        if open_probes is None:
            open_probes = self.open_probes
        if open_probes:
            _reject_encoder_options(encoder, reference, device)
        if encoder is None and reference is None:
            encoder = self.encoder
            reference = self.reference
        nodes = self.nodes
        if self.session and self.finished and isinstance(nodes, int):
            nodes = list(self.session.registry.participants)
        coordinator = Coordinator(
            nodes=nodes,
            probes=probes,
            labelled=labelled,
            reject=reject,
            allow_missing=allow_missing,
            allow_gaps=allow_gaps,
            allow_drift=allow_drift,
            on_batch=on_batch,
            query_mode="open" if open_probes else "hidden",
            owner=Owner(encoder, reference, device=device or self.device),
        )
        return self._run_job(grid, coordinator.create_job_spec())

    def _describe_configuration(self) -> dict[str, object]:
        settings = self.config.model_dump(exclude_defaults=True) if self.config else None
        return {
            "Settings": (settings or "defaults") if self.train else "those of the stored models",
            "Probes": "plaintext" if self.open_probes else "encrypted",
            **super()._describe_configuration(),
        }


def register(
    app: ClientApp, load_data: DataLoaderFn | None, owner: OwnerSource = None, load_test: DataLoaderFn | None = None
) -> None:
    """Add ON-OC's handlers to a `ClientApp`, which keeps its other handlers.

    Parameters
    ----------
    app : ClientApp
        The app to extend.
    load_data : callable or None
        Maps a node's `Context` to `(x, y)`: its images or rows, and one label per sample or one for all. It may instead
        return a flwr-datasets partition, a torch `Dataset` or a `DataLoader`. If None, the node only serves the models
        in its store.
    owner : Owner or callable, optional
        The node's local components and limits, or a function from its `Context` to them.
    load_test : callable, optional
        Like `load_data`, for test data that the node classifies after training. The server receives only the counts
        of rows and of correct predictions, which become Flower's evaluation metrics.
    """
    add_handlers(app, METHOD, create_onoc_runtime_factory(load_data, owner, load_test))


def create_onoc_runtime_factory(
    load_data: DataLoaderFn | None, owner: OwnerSource, load_test: DataLoaderFn | None
) -> RuntimeFactory:
    """Return the factory that creates an ON-OC node from a Flower `Context`. The parameters are those of `register`."""

    def create_node(context: Context, identity: NodeIdentity) -> Node:
        from flower_onoc.node.handler import OnocNode  # A server needs none of a node's imports.

        # A node that is identified only by its partition id has different data in each app.
        has_dedicated_store = "node-name" in context.node_config or "store-path" in context.node_config
        return OnocNode(
            identity,
            partial(load_data, context) if load_data else None,
            owner(context) if callable(owner) else owner,
            load_test=partial(load_test, context) if load_test else None,
            replace_models=not has_dedicated_store,
        )

    return create_runtime_factory(METHOD, create_node)
