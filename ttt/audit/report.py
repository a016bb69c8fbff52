"""A session as one HTML page that needs no network."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import torch

from ttt.audit.superseded import superseded
from ttt.drift import base_norm
from ttt.errors import InputError
from ttt.records.records import Recorder, Records
from ttt.sessions.receipts import AS_TYPED
from ttt.sessions.session import Session, views_of
from ttt.sessions.views import Views
from ttt.storage import Write, files
from ttt.writers import Weights

SHOWN_CHARACTERS = 4000  # of each text
_BATCH = 128


def write_report(session: Session, file: str | os.PathLike[str]) -> dict[str, Any]:
    """Write the page, and return its counts. It holds the session's texts, and `forget` cannot reach it."""
    views, path = views_of(session), require_page(file)
    views.journal.require_outside(path)
    with views.journal.lock():
        writes, revision = session.log(all=True), views.journal.revision()
        parts: dict[str, list[Any]] = {
            "snapshots": session.snapshots(),
            "forgotten": session.tombstones(),
            "refused": session.refusals(),
        }
        reverts = views.journal.reverts()
    facts = [write for write in writes if write.in_force and write.kind == "records"]
    with views.running():
        changes, replaced = _changes(views, writes), superseded(views, facts)
    data = {
        "session": session.name,
        "model": session.binding["model"],
        "digest": revision,
        "typed": {chr(code): typed for code, typed in AS_TYPED.items()},  # so the filter finds what `--matching` does
        "time": datetime.now(UTC).isoformat(),
        "writes": [_described(write, changes.get(write.id, {})) for write in writes],
        "superseded": [asdict(each) for each in replaced],
        "reverts": [revert.to_json() for revert in reverts],
        "unchecked": [write.id for write in facts if write.text is None],
    } | {key: [item.to_json() for item in items] for key, items in parts.items()}
    with views.journal.exporting(path) as partial:
        files.write(partial, _page(data).encode())
    counts = {key: len(data[key]) for key in ("writes", "superseded", *parts)}
    return {"out": str(path)} | counts | {"unchecked": data["unchecked"]}


def require_page(file: str | os.PathLike[str]) -> Path:
    """An earlier report is replaced, so the name must be a page's."""
    path = Path(file).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or os.path.isdir(path):  # noqa: PTH112 (pathlib's form raises)
        raise InputError(f"{str(path)!r} is not the name of a page. Give a file that ends in .html.")
    return path


def _changes(views: Views, writes: list[Write]) -> dict[str, dict[int, float]]:
    """Each write's own change at each layer, as a share of W₀'s norm. Reads whose state is gone are replayed."""
    norms = dict(_record_norms(views, [write.id for write in writes if write.kind == "records"]))
    path, weights = list[str](), Weights()
    for write in writes:
        if write.kind == "chained" and not write.quarantined:
            ancestors = views.journal.chain_before(write.id)
            before = weights if ancestors == path else views.chain.weights(ancestors)
            path, weights = [*ancestors, write.id], views.chain.after(before, write.id)
            norms[write.id] = {i: float((new - before.deltas.get(i, 0)).norm()) for i, new in weights.deltas.items()}
    base = {layer: base_norm(views.lm, layer) for layer in views.journal.binding["settings"]["layers"]}
    return {id: {i: float(f"{norm / base[i]:.3g}") for i, norm in own.items()} for id, own in norms.items()}


def _record_norms(views: Views, ids: list[str]) -> Iterator[tuple[str, dict[int, float]]]:
    for start in range(0, len(ids), _BATCH):
        with views.journal.lock():  # once for many, as taking it checks the journal
            recorder, batch = views.recorder(), {id: views.records(id) for id in ids[start : start + _BATCH]}
        for id, records in batch.items():
            yield id, {recorder.layer: _strongest(recorder, records)}


def _strongest(recorder: Recorder, records: Records) -> float:
    """The Frobenius norm of the largest Δ that one of these spans gives. An answer uses one span."""
    no_cue = torch.zeros(recorder.lm.config.intermediate_size)
    spans = map(records.span, range(len(records.lengths)))
    return max(float(recorder.delta(span, no_cue, 0, None).dense().norm()) for span in spans)


def _described(write: Write, change: dict[int, float]) -> dict[str, Any]:
    described = write.to_json() | {"change": change}
    del described["meta"]
    if write.text is not None and len(write.text) > SHOWN_CHARACTERS:
        described |= {"text": write.text[:SHOWN_CHARACTERS], "cut": len(write.text) - SHOWN_CHARACTERS}
    return described


def _page(data: dict[str, Any]) -> str:
    """Users' text enters only as JSON with no "<" in it, and the script shows it only as text nodes."""
    page, style, *scripts = (
        package_files("ttt.audit").joinpath("page", name).read_text(encoding="utf-8")
        for name in ("report.html", "report.css", "entries.js", "charts.js", "report.js")
    )
    script = "\n".join(['"use strict";', *scripts])
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return page.replace("/* style */", style).replace("/* script */", script).replace('"data goes here"', embedded)
