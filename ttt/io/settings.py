"""The one loader of recipes and jobs. PyYAML gives each value as text, and pydantic reads it by its setting's type.

So a value means what it would on the command line. YAML's own types would take `5e-6` for text, `010` for 8,
and a folder named `1.10` for 1.1.
"""

import difflib
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields, is_dataclass, make_dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

import yaml
from pydantic import BeforeValidator, ConfigDict, TypeAdapter, ValidationError

from ttt.errors import ConfigError
from ttt.io.text import read_text

MAX_BYTES, MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS = 2**20, 16, 20_000, 4000

T = TypeVar("T")


def listed(value: Any) -> list[Any]:
    """One value stands for a list of one."""
    return value if isinstance(value, list) else [] if value is None else [value]


Listed = Annotated[list[T], BeforeValidator(listed)]


def read_settings(path: Path) -> dict[str, Any]:
    """A YAML file's mapping. Its values are lists, mappings, text and None."""
    try:
        settings = _parsed(read_text(path, limit=MAX_BYTES), repr(str(path)))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        where = f", line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{str(path)!r}{where}: {problem}. Correct the YAML, and indent with spaces.") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{str(path)!r} holds no settings. Write `key: value` lines, as the files in configs/ do.")
    return settings


def read_value(text: str, key: str) -> Any:
    """The value of `key=text` on the command line, as if it stood in a file."""
    try:
        return _parsed(text, "The override", key)
    except yaml.YAMLError:
        return text  # such as the pattern *.txt


def read_options(path: Path, names: Iterable[str]) -> dict[str, list[str]]:
    """A job's options, each with the texts that the command line would give it. `max-new` stands for `max_new`."""
    given = {str(key).replace("-", "_"): value for key, value in read_settings(path).items()}
    job: Any = checked(make_dataclass("Job", [(name, Listed[str], None) for name in names]), given, repr(str(path)))
    return {name: texts for name, texts in asdict(job).items() if given.get(name) is not None}


def checked(kind: type[T], settings: dict[str, Any], name: str, also: Sequence[str] = ()) -> T:
    """`settings` as the dataclass `kind`. An error names their source, `name`, and the first key that is wrong.

    `also` lists keys that the caller has dealt with, to be suggested for a misspelt one.
    """
    strictly = ConfigDict(extra="forbid", allow_inf_nan=False)
    try:
        return TypeAdapter(tuple[kind], config=strictly).validate_python([settings])[0]  # type: ignore[valid-type]
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] == "missing")  # a misspelt key is also missing
    key, value = ".".join(map(str, first["loc"][1:])), reprlib.repr(first["input"])
    if first["type"] == "unexpected_keyword_argument":
        fault = str(no_such_key(key, [*_keys(kind, ""), *also]))
    elif first["type"] == "value_error":
        fault = str(first["ctx"]["error"])
    elif first["type"] == "missing":
        fault = f"`{key}` is missing. Add it; the files in configs/ show how."
    elif first["type"] == "dataclass_type":
        example = next(each for each in _keys(kind, "") if each.startswith(re.sub(r"\.\d+", ".0", key) + "."))
        fault = f"`{key}` must hold keys, such as `{example}`; got {value}."
    else:
        wanted = re.sub(r"^\w+ should|, (unable|got) .*", "", first["msg"]).strip()
        fault = f"`{key}` must {wanted}; got {value}."
    raise ConfigError(f"{name}: {fault}")


def no_such_key(key: str, valid: Sequence[str]) -> ConfigError:
    """The error for a misspelt key. It also finds one that is spelt well but in the wrong section."""
    key = key[:100]

    def likeness(candidate: str) -> float:
        whole = difflib.SequenceMatcher(None, key.lower(), candidate).ratio()
        return whole + 2 * difflib.SequenceMatcher(None, key.lower().split(".")[-1], candidate.split(".")[-1]).ratio()

    return ConfigError(f"There is no setting `{key}`. Did you mean `{max(valid, key=likeness)}`?")


def _keys(kind: Any, prefix: str) -> Iterator[str]:
    if is_dataclass(kind):
        for field in fields(kind):
            yield prefix + field.name
            yield from _keys(field.type, f"{prefix}{field.name}.")
    for inner in get_args(kind):
        yield from _keys(inner, prefix + ("0." if get_origin(kind) is list else ""))


def _parsed(text: str, source: str, *key: str) -> Any:
    try:
        return _Loader(text, source, *key).get_single_data()
    except ConfigError:
        raise
    except (ValueError, OverflowError) as error:  # PyYAML lets these through, as for the escape \UFFFFFFFF
        raise yaml.YAMLError(error) from None


class _Loader(yaml.SafeLoader):
    """Leaves all but null as text, and refuses a repeated key, and what is past a limit, before anything is built."""

    def __init__(self, text: str, source: str, *key: str) -> None:
        super().__init__(text)
        self.source, self.path = source, list(key)
        self.sizes: dict[yaml.Node, int] = {}  # with every alias spelt out
        self.size = 0
        self.seen: set[tuple[yaml.Node, str]] = set()  # each mapping's keys

    def compose_node(self, parent: Any, index: Any) -> Any:
        line, before = self.peek_event().start_mark.line + 1, self.size
        is_alias = self.check_event(yaml.AliasEvent)
        self.path.append(index.value if isinstance(index, yaml.ScalarNode) else "")

        def require(holds: bool, fault: str) -> None:
            if not holds:
                key = ".".join(filter(None, self.path))[:100]
                raise ConfigError(f"{self.source}, line {line}: {f'`{key}`' if key else 'this'} {fault}.")

        require(len(self.path) <= MAX_DEPTH, f"is nested more than {MAX_DEPTH} deep. Flatten it")
        if isinstance(index, yaml.ScalarNode):
            spelt = index.value.replace("-", "_")
            require((parent, spelt) not in self.seen, "is given twice. Remove one")
            self.seen.add((parent, spelt))
        node: Any = super().compose_node(parent, index)
        self.size += self.sizes.get(node, MAX_VALUES) if is_alias else 1  # an alias inside its own anchor has no end
        self.sizes[node] = self.size - before
        require(self.size <= MAX_VALUES, f"takes the settings past {MAX_VALUES:,} values, aliases included. Use fewer")
        if isinstance(node, yaml.ScalarNode):
            require(len(node.value) <= MAX_CHARACTERS, f"is longer than {MAX_CHARACTERS:,} characters. Shorten it")
            require(not re.search("[\0\ud800-\udfff]", node.value), "holds what is no character. Remove that escape")
        self.path.pop()
        return node

    def construct_text(self, node: Any) -> str:
        text = str(self.construct_scalar(node))
        return str(Path(text).expanduser()) if text.startswith("~/") else text  # no shell has seen it


_TAG = "tag:yaml.org,2002:"
_Loader.yaml_implicit_resolvers, _Loader.yaml_constructors = {}, {None: yaml.SafeLoader.construct_undefined}
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile("(~|null|Null|NULL|)$"), None)
_Loader.add_implicit_resolver(f"{_TAG}merge", re.compile("<<$"), None)
for _name in ("null", "seq", "map"):
    _Loader.add_constructor(_TAG + _name, yaml.SafeLoader.yaml_constructors[_TAG + _name])
for _name in ("str", "int", "float", "bool"):
    _Loader.add_constructor(_TAG + _name, _Loader.construct_text)
