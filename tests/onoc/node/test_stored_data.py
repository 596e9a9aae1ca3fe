"""What a stored model records about its training data: the columns' names, and the scale of DICOM images."""

import numpy as np
import pandas as pd
import pytest

from flower_base.errors import RemoteSafeError
from flower_base.node.identity import NodeIdentity
from flower_onoc.node.handler import OnocNode
from flower_onoc.node.model_records import ClassModel
from tests.onoc.federation import create_blob_runtimes, generate_blobs, run_job

TABLE = pd.DataFrame(generate_blobs(0), columns=list("abcd"))


def fit_table(identity, table, **options):
    return OnocNode(identity, lambda: (table, 0)).fit(**options)


def test_model_is_not_kept_for_data_with_exchanged_column_names():
    identity = NodeIdentity("node")
    fit_table(identity, TABLE)
    assert fit_table(identity, TABLE.iloc[::-1, ::-1]) == []
    corrected = TABLE.rename(columns={"a": "b", "b": "a"})
    with pytest.raises(RemoteSafeError, match="column names exchanged"):
        fit_table(identity, corrected)
    assert fit_table(identity, corrected, overwrite=True) == [0]


@pytest.mark.parametrize(("older_count", "expected_scale"), [(0, "relative"), (1, "mixed"), (2, "absolute")])
def test_probes_are_read_on_the_dicom_scale_of_the_models(monkeypatch, older_count, expected_scale):
    to_record = ClassModel.to_record

    def to_older_record(model):
        record = to_record(model)
        if model.label < older_count:
            del record.meta["dicom-scale"]
        return record

    def read_probes(schema, dicom_scale):
        scales.append(dicom_scale)
        return np.ones((1, 4))

    scales = []
    monkeypatch.setattr(ClassModel, "to_record", to_older_record)
    runtimes = create_blob_runtimes(2)
    run_job(runtimes)
    run_job(runtimes, read_probes, config=None)
    assert scales == [expected_scale]
