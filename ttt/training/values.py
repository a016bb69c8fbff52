"""The types of a recipe's values: their limits, and the spellings that pydantic would not take by itself."""

import math
import re
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

MAX_TOKENS, MAX_ROWS = 2**22, 2**16
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _guessed(value: Any) -> Any:
    """For settings that have no declared type: each text that spells a number or a truth value, as one."""
    if isinstance(value, dict):
        return {key: _guessed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_guessed(inner) for inner in value]
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := kind(value)):
                return number
    return _TRUTHS.get(str(value).lower(), value)


def _section(value: Any) -> Any:
    """`lora: true` takes the section's defaults, and `lora: false` leaves it out."""
    is_on = _TRUTHS.get(str(value).lower())
    return value if is_on is None else {} if is_on else None


def _project(value: Any) -> Any:
    if _section(value) == {}:
        raise ValueError("`wandb` takes the name of a project, as in `wandb=my-project`.")
    return _section(value)


def _exponent(value: Any) -> Any:
    """`steps: 1e3` is a whole number."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d+", value) else value


_WHOLE, SWITCH = BeforeValidator(_exponent), BeforeValidator(_section)
Whole = Annotated[int, Field(ge=0, lt=2**32), _WHOLE]
Count = Annotated[int, Field(ge=1, lt=2**32), _WHOLE]
Tokens = Annotated[int, Field(ge=0, le=MAX_TOKENS), _WHOLE]
Chunk = Annotated[int, Field(ge=1, le=MAX_TOKENS), _WHOLE]
Length = Annotated[int, Field(ge=2, le=MAX_TOKENS), _WHOLE]
Rows = Annotated[int, Field(ge=1, le=MAX_ROWS), _WHOLE]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Project = Annotated[str | None, BeforeValidator(_project)]
Untyped = Annotated[dict[str, Any], BeforeValidator(lambda given: {} if given is None else _guessed(given))]
