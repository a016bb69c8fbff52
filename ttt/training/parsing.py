"""From a YAML file, the files that it extends, and `key=value` overrides to a checked `Recipe`."""

import glob
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ttt.io.settings import MAX_DEPTH, checked, listed, read_settings, read_value
from ttt.training.recipe import Recipe, require

_SOURCE_LISTS = ("sources", "held_out")


def read_recipe(path: str | os.PathLike[str], overrides: Sequence[str] = (), encoding: str | None = None) -> Recipe:
    """The recipe in a YAML file, on top of the one that it `extends`, and under overrides such as "data.length=512".

    `encoding` is that of the data files whose source names none.
    """
    settings, name = _read(Path(path), ()), repr(os.fspath(path)) + (" with its overrides" if overrides else "")
    for override in overrides:
        _override(settings, override)
    require(  # spelt like one setting, and usually meant as the other
        "lr" not in settings,
        f"{name}: There is no setting `lr`. Did you mean `learning_rate`, or a write's size, `fast_weights.lr`?",
    )
    settings["plugins"] = [*listed(settings.get("plugins")), *listed(settings.pop("plugin", None))]
    if settings.get("output_dir") is None:
        settings.pop("output_dir", None)
    recipe = checked(Recipe, settings, name, also=["extends"])
    for sources in (recipe.data.sources, recipe.data.held_out):
        sources[:] = [replace(source, encoding=source.encoding or encoding) for source in sources]
    folder = f"checkpoints/{Path(path).stem}" + (f"-seed{recipe.seed}" if recipe.seed else "")
    return recipe if "output_dir" in settings else replace(recipe, output_dir=folder)


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    settings = read_settings(path)
    require(path.resolve() not in children, f"{str(path)!r} extends itself. Remove one `extends`.")
    _anchor(settings, path.parent)
    if (parent := settings.pop("extends", None)) is None:
        return settings
    require(isinstance(parent, str), f"{str(path)!r}: `extends` must name one YAML file.")
    inherited = _read(Path(_beside(path.parent, parent)), (*children, path.resolve()))
    inherited.pop("output_dir", None)
    return _merged(inherited, settings)


def _beside(folder: Path, name: Any) -> Any:
    """A relative path in a recipe starts at the recipe's folder if it leads somewhere from there."""
    if isinstance(name, str) and name and (os.path.lexists(folder / name) or glob.glob(name, root_dir=folder)):  # noqa: PTH207
        return os.path.normpath((folder / name).absolute())
    return name


def _anchor(settings: dict[str, Any], folder: Path) -> None:
    if isinstance(model := settings.get("model"), dict):
        model.update({key: _beside(folder, model[key]) for key in {"base", "architecture", "tokenizer"} & set(model)})
    for key in {"plugin", "plugins"} & set(settings):
        settings[key] = [_beside(folder, name) if str(name).endswith(".py") else name for name in listed(settings[key])]
    if isinstance(data := settings.get("data"), dict):
        for key in _SOURCE_LISTS:
            if data.get(key):
                data[key] = [{"path": item} if isinstance(item, str) else item for item in listed(data[key])]
                for source in data[key]:
                    if isinstance(source, dict) and "path" in source:
                        source["path"] = _beside(folder, source["path"])


def _merged(under: Any, over: Any) -> Any:
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {key: _merged(under.get(key), value) for key, value in over.items()}
    return over


def _override(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    parts = key.strip().split(".")
    require(
        key and equals and len(parts) <= MAX_DEPTH,
        f"Write each override as key=value, such as seed=1; got {override[:100]!r}.",
    )
    value = read_value(text, key)
    node: Any = settings
    for depth, part in enumerate(parts):
        place: Any = part
        if isinstance(node, list):
            require(
                part in map(str, range(len(node))),
                f"`{'.'.join(parts[:depth])}` is a list of {len(node)}, so `{key}` needs an index from 0 after it.",
            )
            place = int(part)
        current = node[place] if isinstance(node, list) else node.get(place)
        if depth == len(parts) - 1:
            node[place] = _merged(current, value)
        else:
            if part in _SOURCE_LISTS and current is not None:  # one source may be given without a list
                current = node[place] = listed(current)
            if not isinstance(current, dict | list):
                node[place] = {"path": current} if isinstance(node, list) else {}
            node = node[place]
