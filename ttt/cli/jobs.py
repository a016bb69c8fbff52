"""What the long evaluations share: their options, YAML jobs, loading and progress."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

import ttt
from ttt.cli import models
from ttt.cli.output import err, note
from ttt.errors import ConfigError
from ttt.io.text import read_text

MAX_LENGTH = 2**21
_LOG_SECONDS = 30


def _read_job(context: typer.Context, path: Path | None) -> Path | None:
    """A job's keys become the options' defaults, so that the command line still wins."""
    if path is None:
        return None
    import yaml

    try:
        job = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise ConfigError(f"{str(path)!r} is not valid YAML: {' '.join(str(error).split())}. Mend it.") from None
    if not isinstance(job, dict):
        raise ConfigError(f"{str(path)!r} must hold `option: value` lines, as those in configs/eval do.")
    names = [str(parameter.name) for parameter in context.command.params if parameter.name != "config"]
    context.default_map = {}
    for key, value in job.items():
        if (name := str(key).replace("-", "_")) not in names:
            nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
            raise ConfigError(f"{str(path)!r} has no option `{key}`. Did you mean `{nearest}`?")
        if value is not None:
            values = [_expanded(str(each)) for each in (value if isinstance(value, list) else [value])]
            context.default_map[name] = values if name == "files" else ",".join(values)
    return path


def _expanded(value: str) -> str:
    """No shell has seen a job's paths."""
    return str(Path(value).expanduser()) if value.startswith("~/") else value


Config = Annotated[
    Path | None,
    typer.Option(callback=_read_job, is_eager=True, help="A YAML file of these options. The command line wins."),
]
Out = Annotated[Path | None, typer.Option(help="The job's folder. The same command resumes what it holds.")]
Yarn = Annotated[float | None, typer.Option(min=1, help="Stretch the model's positions this many times, by YaRN.")]
Window = Annotated[int, typer.Option(min=0, help="Past tokens that `window` and `ridge` attend to.")]
LearnedWindow = Annotated[int | None, typer.Option(min=0, help="Bound the attention of the learned arms too.")]
Chat = Annotated[bool | None, typer.Option("--chat/--no-chat", help="By default, the chat template if there is one.")]
Shortcuts = Annotated[bool, typer.Option(help="Skip work that cannot change an answer. Results say where.")]


def parse_names(option: str, text: str, valid: Collection[str]) -> list[str]:
    names = list(dict.fromkeys(text.strip("[]").lower().replace(",", " ").split()))
    if unknown := [name for name in names if name not in valid] or ([] if names else [text]):
        raise ConfigError(f"{option} has no {unknown[0]!r}. Choose among: {', '.join(valid)}.")
    return names


def parse_lengths(option: str, text: str) -> list[int]:
    """Such as "4096,8k,16K", where K is 1,024."""
    found = [re.fullmatch(r"([1-9]\d{0,8})(k?)", part) for part in text.strip("[]").lower().replace(",", " ").split()]
    lengths = {int(match[1]) * (1024 if match[2] else 1) for match in found if match}
    if not found or not all(found) or max(lengths) > MAX_LENGTH:
        raise ConfigError(f"{option} must be numbers of tokens up to 2048K, such as 4096,8k,16K; got {text!r}.")
    return sorted(lengths)


def require_trained(model: str, settings: ttt.TTTConfig, arms: Sequence[str]) -> None:
    if settings.rule != "learned" and (asked := [arm for arm in arms if arm.startswith("learned")]):
        raise ConfigError(
            f"{model!r} has no trained fast weights, which the arm `{asked[0]}` needs. "
            "Train some with `ttt train`, or use the arms `ridge` and `window`."
        )


def load(model: str, settings: ttt.TTTConfig, place: dict[str, Any], yarn: float | None, arms: Sequence[str]) -> Any:
    import torch

    from ttt.modeling.families import causal_lm
    from ttt.modeling.loading import load_config

    if (device := torch.device(place["device_map"])).type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # or every process would also take memory on the first GPU
    if yarn is not None:
        stated = load_config(model)
        rope = stated.rope_parameters
        if rope["rope_type"] not in ("default", "yarn"):
            raise ConfigError(f"{model!r} already scales its positions ({rope['rope_type']}). Leave out --yarn.")
        # Qwen3's config has 40,960 positions: the 32,768 that it was trained on, and room for a reply.
        trained = rope.get("original_max_position_embeddings") or 1 << stated.max_position_embeddings.bit_length() - 1
        scaled = {"rope_type": "yarn", "factor": yarn, "original_max_position_embeddings": trained}
        place = place | {"rope_parameters": scaled, "max_position_embeddings": int(trained * yarn)}
    lm = causal_lm(models.load_patched(model, settings, place))
    if "learned" in arms and not any(p.any() for name, p in lm.named_parameters() if ".ttt_conv." in name):
        raise ConfigError(f"The fast weights of {model!r} are untrained: `ttt_conv` is zero. Train with `ttt train`.")
    return lm


@contextmanager
def progress(shown: bool) -> Iterator[Callable[[str, int, int], None]]:
    """A bar with the time left on a terminal; in a log file, a line now and then."""
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    quiet = not (shown and err.is_terminal)
    with Progress(*columns, console=err, redirect_stdout=False, disable=quiet, speed_estimate_period=3600) as bar:
        task, began = bar.add_task(""), bar.get_time()
        logged = began

        def report(step: str, done: int, total: int) -> None:
            nonlocal logged
            bar.update(task, description=step, completed=done, total=total)
            if shown and quiet and done and (now := bar.get_time()) - logged >= _LOG_SECONDS:
                logged, left = now, (now - began) * (total - done) / done
                note(f"{done / total:.0%} done, about {left / 60:,.0f} min left: {step}")

        yield report
