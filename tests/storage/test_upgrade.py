"""From format 1 to format 2."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from safetensors.torch import load

import ttt
from tests.helpers import ROOT
from tests.sessions.test_released_stores import fixture_model
from tests.storage.helpers import contents, open_journal, remember, session_folder
from ttt.storage import DiskFullError, Folder, VersionError, chain, root


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/v1/store", tmp_path / "store")


def versions(path):
    """The store's format, and that of each of its two old journals."""
    found = [json.loads((path / "store.json").read_bytes())["version"]]
    for name in ("mira", "no text"):
        with closing(sqlite3.connect(session_folder(path, name) / "journal.sqlite")) as db:
            found += db.execute("PRAGMA user_version").fetchone()
    return found


def test_reading_changes_nothing_and_erasing_keeps_the_format(path):
    before, journal = contents(path), Folder(path).journal("mira")
    assert [journal.payload(write.id) for write in journal.log(all=True)] and Folder(path).verify().ok
    assert contents(path) == before
    journal.snapshot("old")
    journal.forget(journal.revert("clean"))
    assert versions(path) == [1, 1, 1]


@pytest.mark.parametrize(("name", "expected"), [("mira", [2, 2, 1]), ("new", [2, 1, 1])])
def test_a_write_upgrades_and_a_release_of_format_1_then_refuses(path, monkeypatch, name, expected):
    old = {name: data for name, data in contents(path).items() if "writes/" in name}
    log = Folder(path).journal("mira").log(all=True)
    remember(open_journal(path, name), "new")
    assert versions(path) == expected and old.items() <= contents(path).items()
    assert Folder(path).journal("mira").log(all=True)[: len(log)] == log and Folder(path).verify().ok

    upgraded = contents(path)
    monkeypatch.setattr(root, "FORMAT_VERSION", 1)
    with pytest.raises(VersionError, match=r"format 2.*Upgrade"):
        Folder(path)
    assert contents(path) == upgraded


def test_a_quantised_record_makes_it_a_store_of_format_2(path):
    write = ttt.Store(path).session("mira", *fixture_model()).remember("A new fact.")
    assert "key_bits" in load(Folder(path).journal("mira").payload(write.id)) and versions(path) == [2, 2, 1]


def test_an_upgrade_that_stops_halfway_is_finished_by_the_next_write(path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DiskFullError):
        patch.setattr(chain, "save", full)
        remember(open_journal(path), "lost")
    assert versions(path) == [2, 1, 1] and Folder(path).verify().ok
    remember(open_journal(path), "kept")
    assert versions(path) == [2, 2, 1]
