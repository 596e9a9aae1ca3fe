from dataclasses import replace

import pytest

from flower_base.errors import UserError
from flower_base.transport.local import run_local_job
from flower_onoc.inference.querier import Querier
from flower_onoc.server.coordinator import Coordinator
from flower_onoc.server.service import create_service_spec
from tests.onoc.federation import create_blob_runtimes, generate_blob_probes, run_job

PROBES, LABELS = generate_blob_probes(5)


@pytest.fixture
def runtimes():
    runtimes = create_blob_runtimes()
    run_job(runtimes)
    return runtimes


@pytest.fixture
def queries(monkeypatch):
    """The size of each batch that is sent to the nodes."""
    sizes = []
    query_nodes = Querier.query_nodes

    def record_and_query(self, batch):
        sizes.append(len(batch))
        return query_nodes(self, batch)

    monkeypatch.setattr(Querier, "query_nodes", record_and_query)
    return sizes


def load_model(coordinator, runtimes):
    return run_local_job(create_service_spec(replace(coordinator, nodes=len(runtimes)), ()), runtimes)


def test_calibration_probes_are_sent_again_only_for_other_models(runtimes, queries):
    coordinator = Coordinator(labelled=(PROBES, LABELS), allow_missing=True)
    first, second = (load_model(coordinator, runtimes).querier.ensemble.calibration for _ in range(2))
    assert queries == [15]
    assert second.temperature == first.temperature
    load_model(coordinator, runtimes[:2])
    assert queries == [15, 15]


def test_failing_load_sends_calibration_probes_once(runtimes, queries):
    coordinator = Coordinator(labelled=(PROBES, [9, *LABELS[1:]]))
    for _ in range(2):
        with pytest.raises(UserError, match="calibration label 9"):
            load_model(coordinator, runtimes)
    assert queries == [15]
