"""Strict settings models, and their errors as one sentence."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from micefleet.errors import InputError, suggestion


class StrictModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, Mapping) else ():
            if key not in known:
                raise InputError(f"there is no setting {key!r}; {suggestion(str(key), known)}")
        return given


def validate[AnyModel: StrictModel](model: type[AnyModel], given: Mapping[str, Any]) -> AnyModel:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise InputError(_sentence(error)) from None


def _sentence(error: ValidationError) -> str:
    first = error.errors()[0]
    where = ".".join(str(part) for part in first["loc"] if not _is_pydantic_label(str(part)))
    if first["type"] == "value_error":
        cause = str(first["ctx"]["error"])
    elif first["type"] == "missing":
        cause = "it is required"
    else:
        cause = f"{first['msg'][0].lower()}{first['msg'][1:]}, not {repr(first['input'])[:80]}"
    subject = f"Bad setting {where}" if where else "Bad settings"
    return f"{subject}: {cause}" + ("" if cause.endswith((".", "?")) else ".")


def _is_pydantic_label(part: str) -> bool:
    return part.endswith("]") or part in ("int", "float", "str", "bool", "constrained-int")
