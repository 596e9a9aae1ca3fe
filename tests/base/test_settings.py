from typing import ClassVar

import pytest
from pydantic import Field

from flower_base.errors import UserError
from flower_base.settings import Settings


class ExampleSettings(Settings):
    presets: ClassVar = {"paper": {"step_size": 0.5, "depth": 3}}

    preset: str = "default"
    step_size: float = Field(0.1, gt=0)
    depth: int = 1


def test_explicit_value_overrides_preset():
    for config in (
        ExampleSettings.parse({"preset": "paper", "step-size": "0.1"}),
        ExampleSettings(preset="paper", step_size=0.1),
    ):
        assert (config.step_size, config.depth) == (0.1, 3)


def test_parse_reports_all_problems_with_remedies():
    with pytest.raises(UserError) as error:
        ExampleSettings.parse({"step-sise": 1, "depth": "deep", "zzz": 0})
    lines = str(error.value).splitlines()[1:]
    assert len(lines) == 3
    assert "depth='deep'" in lines[0]
    assert "Did you mean `step-size`?" in lines[1]
    assert "Choose from: preset, step-size, depth" in lines[2]
