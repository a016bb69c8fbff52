"""The options that every evaluation takes, from the command line or from a YAML job."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from ttt.cli import models
from ttt.cli.memory import DEFAULT_MODEL as CHAT_MODEL
from ttt.cli.memory import Encoder
from ttt.cli.output import Encoding, Json
from ttt.cli.run import DEFAULT_MODEL as BASE_MODEL
from ttt.errors import ConfigError
from ttt.evaluation.arms import HELP

MAX_LENGTH, MAX_SAMPLES = 2**21, 100_000


def _read_job(context: typer.Context, path: Path | None) -> Path | None:
    """A job's keys become the options' defaults, so that the command line still wins."""
    if path is None:
        return None
    from ttt.io.settings import read_options

    parameters = [each for each in context.command.params if each.name != "config"]
    options = {flag.lstrip("-").replace("-", "_"): each for each in parameters for flag in each.opts}
    context.default_map = {}
    for key, texts in read_options(path, options).items():
        option = options[key]
        context.default_map[str(option.name)] = value = (
            texts if option.multiple or option.nargs < 0 else ",".join(texts)
        )
        try:
            option.process_value(context, value)
        except typer.BadParameter as error:
            raise ConfigError(f"{str(path)!r}: `{key}`: {error.message[:200]} Correct it.") from None
    return path


def _factor(value: float | None) -> float | None:
    if value is not None and not 1 <= value <= 1024:
        raise ConfigError(f"--yarn must be a factor from 1 to 1,024; got {value}.")
    return value


Seed = Annotated[int, typer.Option(min=-(2**63), max=2**63, help="Chooses the samples.")]
Shortcuts = Annotated[bool, typer.Option(help="Skip work that cannot change an answer. Results say where.")]
Passages = Annotated[
    int | None,
    typer.Option("--passages", "--sentences", min=1, max=1000, help="How many `bm25`, `selected` and `phrased` get."),
]


@dataclass
class Scoring(models.Setup):
    """For an evaluation that scores a text."""

    model: models.Model = BASE_MODEL
    arms: Annotated[str | None, typer.Option(help=HELP)] = None
    out: Annotated[Path | None, typer.Option(help="The job's folder. The same command resumes what it holds.")] = None
    config: Annotated[
        Path | None,
        typer.Option(callback=_read_job, is_eager=True, help="A YAML file of these options. The command line wins."),
    ] = None
    encoding: Encoding = None
    yarn: Annotated[
        float | None, typer.Option(callback=_factor, help="Stretch the model's positions this many times, by YaRN.")
    ] = None
    window: Annotated[int, typer.Option(min=0, max=MAX_LENGTH, help="Past tokens that a rule's arms attend to.")] = 256
    learned_window: Annotated[
        int | None, typer.Option(min=0, max=MAX_LENGTH, help="The same for a trained rule.", show_default="all")
    ] = None
    json: Json = False


@dataclass
class Asking(Scoring):
    """For an evaluation that asks questions."""

    model: models.Model = CHAT_MODEL
    chat: Annotated[
        bool | None, typer.Option("--chat/--no-chat", help="By default, the chat template if there is one.")
    ] = None
    passages: Passages = None
    context_tokens: Annotated[int | None, typer.Option(min=256, max=MAX_LENGTH, help="A limit for `context`.")] = None
    encoder: Encoder = None
    shortcuts: Shortcuts = True


def parse_names(text: str) -> list[str]:
    return list(dict.fromkeys(text.strip("[]").lower().replace(",", " ").split()))


def parse_lengths(option: str, text: str) -> list[int]:
    """Such as "4096,8k,16K", where K is 1,024."""
    found = [re.fullmatch(r"([1-9]\d{0,8})(k?)", part) for part in parse_names(text)]
    lengths = {int(match[1]) * (1024 if match[2] else 1) for match in found if match}
    if not found or not all(found) or max(lengths) > MAX_LENGTH:
        raise ConfigError(f"{option} must be numbers of tokens up to 2048K, such as 4096,8k,16K; got {text[:80]!r}.")
    return sorted(lengths)
