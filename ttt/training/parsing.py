"""From a YAML file and `key=value` overrides to a checked `Recipe`."""

import difflib
import glob
import math
import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from ttt.errors import ConfigError
from ttt.io.text import read_text
from ttt.training.recipe import Recipe, Source, require

_SOURCE_LISTS = ("sources", "held_out")
_WANTED = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text", dict: "a mapping"}


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, and leaves numbers and dates as text, for each setting to read by its type.

    YAML 1.1 would take `5e-6` for text, `010` for 8, and a folder named `1.10` for 1.1.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_recipe(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    """The recipe in a YAML file, on top of the one that it `extends`, and under overrides such as "data.length=512"."""
    settings = _read(Path(path), ())
    for override in overrides:
        _override(settings, override)
    if settings.get("output_dir") is None:
        seed = _build(int, settings.get("seed", 0), "seed")
        settings["output_dir"] = f"checkpoints/{Path(path).stem}" + (f"-seed{seed}" if seed else "")
    return _build(Recipe, settings, "")


def no_such_key(key: str, valid: Sequence[str]) -> ConfigError:
    """The error for a misspelt key. It also finds one that is spelt well but in the wrong section."""
    if key == "lr":  # spelt like one setting, and usually meant as the other
        return ConfigError(
            "There is no setting `lr`. Did you mean `learning_rate`, or a write's size, `fast_weights.lr`?"
        )

    def likeness(candidate: str) -> float:
        whole = difflib.SequenceMatcher(None, key.lower(), candidate).ratio()
        return whole + 2 * difflib.SequenceMatcher(None, key.lower().split(".")[-1], candidate.split(".")[-1]).ratio()

    return ConfigError(f"There is no setting `{key}`. Did you mean `{max(valid, key=likeness)}`?")


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    require(path.resolve() not in children, f"{str(path)!r} extends itself. Remove one `extends`.")
    try:
        settings = yaml.load(read_text(path), _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        where = f", line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{str(path)!r}{where}: {problem}. Correct the YAML, and indent with spaces.") from None
    require(isinstance(settings, dict), f"{str(path)!r} is not a recipe. Write `key: value` lines, as in configs/.")
    _anchor(settings, path.parent)
    if (parent := settings.pop("extends", None)) is None:
        return settings
    require(isinstance(parent, str), f"`extends` must name one YAML file; got {parent!r}.")
    inherited = _read(Path(_beside(path.parent, parent)), (*children, path.resolve()))
    inherited.pop("output_dir", None)
    return _merged(inherited, settings)


def _beside(folder: Path, name: Any) -> Any:
    """A relative path in a recipe starts at the recipe's folder if it leads somewhere from there."""
    if isinstance(name, str) and name and ((folder / name).exists() or glob.glob(name, root_dir=folder)):  # noqa: PTH207
        return os.path.normpath((folder / name).absolute())
    return name


def _anchor(settings: dict[str, Any], folder: Path) -> None:
    if isinstance(model := settings.get("model"), dict):
        model.update({key: _beside(folder, model[key]) for key in {"base", "architecture", "tokenizer"} & set(model)})
    if isinstance(data := settings.get("data"), dict):
        for key in _SOURCE_LISTS:
            if data.get(key):
                data[key] = [{"path": item} if isinstance(item, str) else item for item in _listed(data[key])]
                for source in data[key]:
                    if isinstance(source, dict) and "path" in source:
                        source["path"] = _beside(folder, source["path"])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _merged(under: Any, over: Any) -> Any:
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {key: _merged(under.get(key), value) for key, value in over.items()}
    return over


def _override(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    require(key and equals, f"Write each override as key=value, such as seed=1; got {override!r}.")
    try:
        value = yaml.load(text, _Loader)
    except yaml.YAMLError:
        value = text  # such as the pattern *.txt
    node: Any = settings
    parts = key.strip().split(".")
    for depth, part in enumerate(parts):
        place: Any = part
        if isinstance(node, list):
            require(
                part.isdecimal() and int(part) < len(node),
                f"`{'.'.join(parts[:depth])}` is a list of {len(node)}, so `{key}` needs an index from 0 after it.",
            )
            place = int(part)
        current = node[place] if isinstance(node, list) else node.get(place)
        if depth == len(parts) - 1:
            node[place] = _merged(current, value)
        else:
            if part in _SOURCE_LISTS and current is not None:  # one source may be given without a list
                current = node[place] = _listed(current)
            if not isinstance(current, dict | list):
                node[place] = {"path": current} if isinstance(node, list) else {}
            node = node[place]


def _build(kind: Any, value: Any, key: str) -> Any:
    """`value` as an instance of the annotation `kind`."""
    if get_origin(kind) in (Union, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
        if value is None or (is_dataclass(kind) and value is False):
            return None
        value = {} if is_dataclass(kind) and value is True else value
    if is_dataclass(kind):
        return _section(kind, {"path": value} if kind is Source and isinstance(value, str) else value, key)
    if get_origin(kind) is list:
        items = [] if value is None else _listed(value)
        return [_build(get_args(kind)[0], item, f"{key}.{index}") for index, item in enumerate(items)]
    if get_origin(kind) is Literal:
        require(value in get_args(kind), f"`{key}` must be one of {', '.join(get_args(kind))}; got {value!r}.")
        return value
    kind = get_origin(kind) or kind
    value = value if kind is str else _with_numbers(value)
    if (kind is float and type(value) is int) or (kind is int and type(value) is float and value.is_integer()):
        value = kind(value)
    if kind is dict and value is None:
        return {}
    require(type(value) is kind, f"`{key}` must be {_WANTED[kind]}; got {value!r}.")
    return str(Path(value).expanduser()) if kind is str and value.startswith("~/") else value


def _with_numbers(value: Any) -> Any:
    """`value` with each text that spells a finite number read as one."""
    if isinstance(value, dict):
        return {key: _with_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_numbers(inner) for inner in value]
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := kind(value)):
                return number
    return value


def _section(kind: Any, given: Any, key: str) -> Any:
    require(isinstance(given, dict), f"`{key}` must hold keys, such as `{key}.{fields(kind)[0].name}`; got {given!r}.")
    prefix, known = f"{key}." if key else "", {field.name: field for field in fields(kind)}
    for name in given:
        if name not in known:
            raise no_such_key(f"{prefix}{name}", [*_keys(kind, prefix), *_keys(Recipe, ""), "extends"])
    values = {}
    for name, field in known.items():
        if name in given:
            values[name] = value = _build(field.type, given[name], prefix + name)
            if (least := field.metadata.get("least")) is not None and value is not None:
                require(value >= least, f"`{prefix}{name}` must be at least {least}; got {value}.")
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ConfigError(f"The recipe lacks `{prefix}{name}`. Add it; the files in configs/ show how.")
    return kind(**values)


def _keys(kind: Any, prefix: str) -> Iterator[str]:
    for field in fields(kind):
        yield prefix + field.name
        for inner in (field.type, *get_args(field.type)):
            if is_dataclass(inner):
                yield from _keys(inner, f"{prefix}{field.name}.{'0.' if get_origin(field.type) is list else ''}")
