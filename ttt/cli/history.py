"""The session commands that need no model. They import no torch, so they answer at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ttt.cli.output import Json, note, print_json, printable, say
from ttt.errors import InputError
from ttt.memory.history import SessionHistory
from ttt.memory.store import Store
from ttt.storage import Forgotten

DEFAULT_STORE = Path("~/.local/share/inplace-ttt/store")

Name = Annotated[str, typer.Argument(metavar="SESSION", help="The session's name: any text.")]
Folder = Annotated[Path, typer.Option("--store", envvar="TTT_STORE", help="The store's folder.")]


def open_store(folder: Path) -> Store:
    return Store(folder.expanduser())


def log(
    name: Annotated[str | None, typer.Argument(metavar="[SESSION]", help="With none, list the sessions.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Also list reverted writes.")] = False,
    store: Folder = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """List a session's writes, oldest first, and its snapshots."""
    if name is None:
        names = open_store(store).sessions()
        return print_json({"sessions": names}) if json else say("\n".join(names) or "The store has no sessions.")
    session = open_store(store).session(name)
    if not json:
        return print_log(session, everything)
    parts = {"writes": session.log(everything), "snapshots": session.snapshots(), "forgotten": session.tombstones()}
    return print_json({key: [item.to_json() for item in items] for key, items in parts.items()})  # type: ignore[attr-defined]


def print_log(session: SessionHistory, everything: bool = False) -> None:
    rows = []
    for write in session.log(everything):
        text = f"({write.tokens:,} tokens, text not kept)" if write.text is None else " ".join(write.text[:300].split())
        text = (text if len(text) <= 80 else text[:79] + "…") + (f" [{write.source}]" if write.source else "")
        kind = write.kind if write.in_force else f"{write.kind}, reverted"
        rows.append(printable(f"{write.id}  {write.time:%Y-%m-%d %H:%M}Z  {kind}  {text}").replace("\n", " "))
    say("\n".join(rows) or "No writes are in force.")
    for point in session.snapshots():
        say(f"Snapshot {point.name!r} is at {point.point}.")


def snapshot(
    name: Name,
    label: Annotated[str, typer.Argument(metavar="NAME", help="Any text but 'clean' and 'now'.")],
    store: Folder = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Name the session's present point."""
    made = open_store(store).session(name).snapshot(label)
    print_json(made.to_json()) if json else say(f"Snapshot {made.name!r} is at {made.point}.")


def revert(
    name: Name,
    point: Annotated[str, typer.Argument(help="A snapshot, a write's id, or 'clean'.")],
    store: Folder = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Move the session to an earlier or later point. Nothing is erased."""
    left = open_store(store).session(name).revert(point)
    print_json({"point": point, "left": left}) if json else print_reverted(point, left)


def print_reverted(point: str, left: str) -> None:
    say(f"Reverted to {point!r}. To undo that, revert to {left}.")


def forget(
    name: Name,
    write_id: Annotated[str, typer.Argument(metavar="ID", help="The write's id, from `ttt log`.")],
    cascade: Annotated[bool, typer.Option("--cascade", help="Also erase later reads that kept no text.")] = False,
    store: Folder = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Erase one write everywhere, as if it had never been made."""
    forgotten = open_store(store).session(name).forget(write_id, cascade=cascade)
    print_json(forgotten.to_json()) if json else print_forgotten(forgotten)


def print_forgotten(forgotten: Forgotten) -> None:
    say(f"Erased {', '.join(forgotten.erased)}.")
    if forgotten.stale:
        say(f"These later reads will be replayed without it when next needed: {', '.join(forgotten.stale)}.")


def delete(
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    store: Folder = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Erase a whole session. This cannot be undone."""
    opened = open_store(store)
    if not yes and name in opened.sessions():
        note(f"Erase the session {name!r} and all that it holds? [y/N]")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise InputError("Nothing was deleted. Answer y, or pass --yes.")
    opened.delete(name)
    print_json({"deleted": name}) if json else say(f"Deleted the session {name!r}.")


def verify(
    name: Annotated[str | None, typer.Argument(metavar="[SESSION]", help="With none, the whole store.")] = None,
    store: Folder = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Check every file and journal entry. Exits with 1 if any is damaged."""
    report = open_store(store).verify(name)
    if json:
        print_json(report.to_json())
    else:
        for problem in report.problems:
            say(problem)
        say(f"Sessions: {report.sessions}. Writes: {report.writes}. Problems: {len(report.problems) or 'none'}.")
    if not report.ok:
        raise typer.Exit(1)
