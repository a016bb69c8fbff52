"""The session commands that load a model."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ttt
from ttt.cli import models
from ttt.cli.output import Json, note, print_json, say
from ttt.cli.timeline import DEFAULT_STORE, At, Folder, Name, open_store
from ttt.errors import ConfigError, InputError
from ttt.sessions.timeline import require_text
from ttt.storage import NOW, NotFoundError, Write

if TYPE_CHECKING:
    from ttt.sessions.session import Session

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[str | None, typer.Option(help=f"By default the session's own; for a new one, {DEFAULT_MODEL}.")]
Text = Annotated[str | None, typer.Argument(help="The text, unless --file gives it.")]
File = Annotated[Path | None, typer.Option(help="Plain text, Markdown, or a chat log in JSON or JSON Lines.")]
Source = Annotated[str | None, typer.Option(help="Where the text came from. By default the file's name.")]
KeepText = Annotated[
    bool | None, typer.Option("--keep-text/--no-keep-text", help="By default as when created. Not encryption.")
]
NewTokens = Annotated[int, typer.Option(min=1, help="The longest answer, in tokens.")]
Complete = Annotated[bool, typer.Option("--complete", help="Continue it as plain text instead.")]
Placement = tuple[str, models.Precision, str]


def open_session(
    store: Path,
    name: str,
    model: str | None,
    where: Placement,
    *,
    create: bool,
    keep_text: bool | None = None,
    points: Sequence[str] = (),
) -> "Session":
    """Whatever can be refused without the model is refused before it loads."""
    opened, binding = open_store(store), {}
    try:
        history = opened.session(name)
    except NotFoundError:
        if not create:
            raise
    else:
        binding = history.binding
        for point in points:
            history.ids(at=point)
    return opened.session(name, *load_for(name, binding, model, where), keep_text=keep_text)


def load_for(name: str, binding: dict[str, Any], model: str | None, where: Placement) -> tuple[Any, Any]:
    """The patched model and the tokenizer for a session's binding, which is empty if the session is new."""
    if model is None and binding and not binding["model"]:
        raise ConfigError(f"Session {name!r} was made with a model that had no name. Save it, and pass --model.")
    source = model or binding.get("model") or DEFAULT_MODEL
    revision = {"revision": binding["revision"]} if model is None and binding.get("revision") else {}

    models.quieten()
    config = _settings(source, binding.get("settings"), revision)
    loaded = models.load_patched(source, config, models.placement(*where) | revision)
    return loaded, ttt.load_tokenizer(source, **revision)


def _settings(source: str, stored: dict[str, Any] | None, revision: dict[str, str]) -> ttt.TTTConfig:
    """The session's settings if the checkpoint can take them. Else its own, which the session then refuses."""
    from ttt.modeling.loading import load_config

    if stored is None:
        return models.settings_for(source)
    checkpoint = load_config(source, **revision)
    if stored["rule"] == "ridge":
        fits = max(stored["layers"]) < checkpoint.num_hidden_layers
    else:
        fits = set(stored["layers"]) <= set(getattr(checkpoint, "ttt_layers", ()))
    return ttt.TTTConfig(**stored) if fits else models.settings_for(source)


def _given(text: str | None, file: Path | None, source: str | None) -> tuple[str, str | None]:
    if (text is None) == (file is None):
        raise InputError("Give either a text or --file, and not both.")
    if file is None:
        return require_text(text), source
    from ttt.io.sources import read_source

    return require_text(read_source(file).text), source or file.name


def print_written(write: Write) -> None:
    if write.quarantined:
        say(f"The source is untrusted, so {write.id} is in quarantine. It has no effect until `ttt approve`.")
        return
    say(f"{'Remembered' if write.kind == 'records' else 'Read'} {write.tokens:,} tokens as {write.id}.")
    if write.meta.get("unwritten"):
        say(f"The last {write.meta['unwritten']:,} were not written: the learned rule writes whole chunks only.")


def _write_command(method: str, summary: str) -> Callable[..., None]:
    """The command for a session's `remember` or `read`, which take the same options."""

    def command(
        name: Name,
        text: Text = None,
        file: File = None,
        source: Source = None,
        keep_text: KeepText = None,
        store: Folder = DEFAULT_STORE,
        model: Model = None,
        device: models.Device = "auto",
        dtype: models.Dtype = models.Precision.auto,
        attention: models.Attention = "auto",
        json: Json = False,
    ) -> None:
        text, source = _given(text, file, source)
        session = open_session(store, name, model, (device, dtype, attention), create=True, keep_text=keep_text)
        write = getattr(session, method)(text, source=source)
        print_json(write.to_json()) if json else print_written(write)

    command.__name__, command.__doc__ = method, summary
    return command


remember = _write_command("remember", "Write facts to a session's memory, to be recalled from the weights alone.")
read = _write_command("read", "Adapt a session to a long text, on top of what it has read. For facts, use `remember`.")


def ask(
    name: Name,
    question: Annotated[str, typer.Argument(help="Goes through the model's chat template.")],
    max_new_tokens: NewTokens = 64,
    complete: Complete = False,
    at: At = NOW,
    records: Annotated[int, typer.Option(min=1, help="Go on to related records, up to this many in all.")] = 1,
    new: Annotated[bool, typer.Option("--new", help="Accept a session that does not exist, as empty.")] = False,
    store: Folder = DEFAULT_STORE,
    model: Model = None,
    device: models.Device = "auto",
    dtype: models.Dtype = models.Precision.auto,
    attention: models.Attention = "auto",
    json: Json = False,
) -> None:
    """Ask with a session's memory. No stored text enters the prompt, and nothing is written."""
    require_text(question, "question")
    session = open_session(store, name, model, (device, dtype, attention), create=new, points=[at])
    answer = (session.complete if complete else session.ask)(question, max_new_tokens, at=at, records=records)
    if json:
        print_json(answer.to_json())
    else:
        say(answer.text)
        sys.stdout.flush()
        note(f"(from {', '.join(answer.write_ids)})" if answer.write_ids else "(no memory was used)")


COMMANDS = (remember, read, ask)
