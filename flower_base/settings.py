"""The base class of typed settings. The run config, `--set` and the settings page are derived from its subclasses."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from flower_base.errors import UserError, format_bullet_list


def _to_kebab_case(name: str) -> str:
    return name.replace("_", "-")


class Settings(BaseModel):
    """Immutable scalar settings, named in snake case in Python and in kebab case everywhere else."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=_to_kebab_case, validate_by_name=True, allow_inf_nan=False
    )

    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """The field values of each preset. A value that the user sets takes precedence."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        preset = cls.presets.get(str(values.get("preset", "default")), {})
        return {_to_kebab_case(str(key)): value for key, value in [*preset.items(), *values.items()]}

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, which may be strings. Raise one `UserError` that lists every problem."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [cls._format_problem(problem) for problem in error.errors()]
            raise UserError(format_bullet_list("These settings cannot be used:", problems)) from None

    @classmethod
    def _format_problem(cls, problem: Mapping[str, Any]) -> str:
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return reason
        key = _to_kebab_case(str(problem["loc"][0]))
        if problem["type"] != "extra_forbidden":
            return f"{key}={problem['input']!r}: {reason}."
        valid_keys = [_to_kebab_case(name) for name in cls.model_fields]
        return f"There is no setting `{key}`. {format_suggestion(key, valid_keys)}"


def format_suggestion(key: str, valid_keys: list[str]) -> str:
    """Return a sentence that suggests the valid key closest to `key`, or lists all of `valid_keys`."""
    close_matches = get_close_matches(key, valid_keys, n=1)
    return f"Did you mean `{close_matches[0]}`?" if close_matches else f"Choose from: {', '.join(valid_keys)}."
