import pytest

from flower_base.errors import UserError
from sim.reproduce.onoc import run_experiments
from sim.run import run
from sim.spec import RunSpec

FIGURE_NAMES = {"reconstructions", "codebooks", "training-curves", "t-sne-by-stage", "rate-distortion-curves"}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("onoc")
    run_experiments(directory, quick=True)
    return directory


@pytest.mark.parametrize(
    "name", ["the-default", "unequal-classes", "rejection", "membership-inference", "differential-privacy"]
)
def test_quick_run_writes_default_preset_table(output_directory, name):
    assert "| digits |" in (output_directory / f"{name}.md").read_text(encoding="utf-8")


def test_quick_run_writes_distortion_table(output_directory):
    assert "t=0.4" in (output_directory / "test-error-by-distortion.md").read_text(encoding="utf-8")


def test_quick_run_saves_and_embeds_every_figure(output_directory):
    assert {path.stem for path in output_directory.glob("*.png")} == FIGURE_NAMES
    assert (output_directory / "report.html").read_text(encoding="utf-8").count("<img") == len(FIGURE_NAMES)


def test_dirichlet_split_tolerates_small_classes_at_nodes():
    settings = {"image_size": 8, "augment": False}
    spec = RunSpec(split="dirichlet:0.3", nodes=4, max_rows=600, settings=settings)
    assert run(spec).scores["accuracy"] > 0.85


def test_column_split_is_rejected():
    with pytest.raises(UserError, match="splits by row"):
        run(RunSpec(split="column"))
