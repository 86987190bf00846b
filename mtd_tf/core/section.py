"""The base of every group of settings."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

_NAMES = (str, str | None, list[str], list[str] | None)


class Section(BaseModel):
    """Refuses unknown keys, and keeps values out of error messages, since one of them is a seed."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    def with_values(self, **values: Any) -> Self:
        """Gives a copy with some values replaced. They are not validated."""
        return self.model_copy(update=values)

    @field_validator("*", mode="before")
    @classmethod
    def _truth_values_as_names(cls, value: Any, info: ValidationInfo) -> Any:
        """A class or a category may be called `True`."""
        if cls.model_fields[str(info.field_name)].annotation not in _NAMES:
            return value
        if isinstance(value, list):
            return [str(item) if isinstance(item, bool) else item for item in value]
        return str(value) if isinstance(value, bool) else value
