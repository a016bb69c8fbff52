"""One session's writes, snapshots and erasures."""

import copy
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from ttt.storage.directory import SessionDirectory, no_such_session
from ttt.storage.errors import BindingError, DependentsError, NotFoundError, StaleError, StoreError, explained
from ttt.storage.history import CLEAN, NOW, History, Node
from ttt.storage.names import check_name, file_name, suggestion
from ttt.storage.root import Root
from ttt.storage.values import Forgotten, Json, Kind, Snapshot, Tombstone, Write


class Journal:
    """A session's history, safe to use from several threads and processes. Get it from `Folder.journal`."""

    def __init__(self, root: Root, name: str, binding: Json | None) -> None:
        check_name(name)
        self.name = name
        self._directory = SessionDirectory(root, file_name(name))
        self._given = json.loads(json.dumps(binding))  # as it would come back from the disk
        with self._directory.opened():
            history = self._directory.history
            self._found = history.binding if history.seq else None
            self._checked()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep the session from changing. Re-entrant.

        A session that is not on disk has nothing for another process to wait on. The holder sees
        it empty until its own first write, which goes after whatever was written meanwhile.
        """
        with self._directory.opened():
            self._checked()
            yield

    @property
    def exists(self) -> bool:
        with self._directory.opened():
            return self._directory.history.seq > 0

    @property
    def binding(self) -> Json:
        """The stored binding, or the given one while the session is not on disk."""
        with self._open() as history:
            return copy.deepcopy(history.binding if history.seq else self._given)

    def revision(self) -> str:
        """The hash at the end of the chain, which no other history shares; "empty" if there is none."""
        with self._open() as history:
            return history.hash or "empty"

    def point(self) -> str:
        """The present point in history: "clean", or the id of the last write in force."""
        with self._open() as history:
            return history.surviving(history.head)

    def ids(self, kind: Kind | None = None) -> list[str]:
        """The ids of the writes in force, oldest first. Unlike `log`, it reads none of their files."""
        with self._open() as history:
            if kind == "chained":
                return history.chain(history.head)
            return [id for id in history.in_force(history.head) if kind in (None, history.nodes[id].kind)]

    def log(self, all: bool = False) -> list[Write]:
        """The writes in force, oldest first; with `all`, the reverted ones too."""
        with self._open() as history:
            in_force = set(history.in_force(history.head))
            return [self._describe(n, n.id in in_force) for n in history.living() if all or n.id in in_force]

    def get(self, id: str) -> Write:
        """One write, in force or reverted."""
        with self._open() as history:
            return self._describe(self._node(id), id in history.in_force(history.head))

    def append(
        self,
        kind: Kind,
        *,
        text: str | None,
        source: str | None,
        tokens: int,
        meta: Json,
        payload: bytes | None,
        state: bytes | None = None,
        after: list[str] | None = None,
    ) -> Write:
        """Add a write at the head. It is on the disk, whole, when this returns.

        Records have their keys and values as `payload`. A chained write has its token ids as `payload`
        (None if they are not to be kept) and the dense weights after it as `state`; `after` lists
        the chained writes that it was computed from, oldest first.
        """
        if kind not in ("records", "chained"):
            raise ValueError(f"The kind of a write is 'records' or 'chained', not {kind!r}.")
        if kind == "records" and (payload is None or state is not None):
            raise ValueError("Records need a payload, and have no state.")
        if payload is None and state is None:
            raise ValueError("A chained write needs its token ids or its state.")
        salt = secrets.token_hex(32)
        details = _encode({"salt": salt, "source": source, "text": text, "tokens": tokens, "meta": meta})
        contents = {"details": details, "payload": payload, "state": state}
        with self._open() as history:
            if kind == "chained" and not history.seq:
                self._require_chain([], after)  # a refused write must not create the session
            history = self._created()
            if kind == "chained":
                self._require_chain(history.chain(history.head), after)
            while (id := secrets.token_hex(5)) in history.nodes or id in history.snapshots:
                pass
            present = {role: data for role, data in contents.items() if data is not None}
            self._directory.commit({"op": "write", "id": id, "kind": kind}, present, salt)
            return _as_write(history.nodes[id], json.loads(details), in_force=True)

    def payload(self, id: str) -> bytes:
        with self._open():
            node = self._node(id)
            if "payload" not in node.files:
                raise NotFoundError(f"Write {id} cannot be replayed: its text was not kept. Read it again.")
            return self._directory.tensors(node, "payload")

    def state(self, id: str) -> bytes | None:
        """The dense state after a chained write, or None if it has to be replayed."""
        with self._open():
            node = self._node(id)
            return self._directory.tensors(node, "state") if "state" in node.files else None

    def keep_state(self, id: str, state: bytes, *, after: list[str], meta: Json | None = None) -> None:
        """Take the state that a replay gave, and merge `meta` into the write's own.

        `after` lists the chained writes before this one, oldest first. A state that neither the head
        nor a snapshot uses is not stored.
        """
        with self._open() as history:
            node = history.nodes.get(id)
            if node is None or node.forgotten:
                raise StaleError(f"Write {id} was erased while it was being replayed. Try again.")
            if node.kind != "chained":
                raise ValueError(f"Write {id} holds records, which have no state.")
            self._require_chain(history.chain(node.base), after)
            details, contents = self._directory.details(node), {}
            if id in history.needed_states():
                contents["state"] = state
            if meta and (merged := details["meta"] | meta) != details["meta"]:
                contents["details"] = _encode(details | {"meta": merged})
            if contents:
                self._directory.commit({"op": "replay", "id": id}, contents, details["salt"])

    def snapshot(self, name: str) -> Snapshot:
        """Name the present point."""
        check_name(name, "snapshot")
        if name in (CLEAN, NOW):
            raise StoreError(f"The snapshot name {name!r} is reserved. Choose another.")
        with self._open():
            history = self._created()
            if name in history.snapshots or name in history.nodes:
                what = "a snapshot" if name in history.snapshots else "a write"
                raise StoreError(f"Session {self.name!r} already has {what} {name!r}. Choose another name.")
            self._directory.commit({"op": "snapshot", "name": name, "point": history.surviving(history.head)})
            return _as_snapshot(history, name)

    def snapshots(self) -> list[Snapshot]:
        """Oldest first."""
        with self._open() as history:
            return [_as_snapshot(history, name) for name in history.snapshots]

    def resolve(self, point: str) -> str:
        """The write id, or "clean", that a snapshot name, a write id, "clean" or "now" stands for."""
        with self._open() as history:
            if point == NOW:
                return history.surviving(history.head)
            if point in history.snapshots:
                return history.surviving(history.snapshots[point][0])
            if point == CLEAN or point in history.nodes:
                return history.surviving(point)
            hint = suggestion(point, [*history.snapshots, CLEAN], "Give a snapshot, a write's id or 'clean'.")
            raise NotFoundError(f"Session {self.name!r} has no snapshot or write {point!r}. {hint}")

    def revert(self, point: str) -> str:
        """Move the head to `point`, and return the point that it left. No write is lost."""
        with self._open() as history:
            left, target = history.surviving(history.head), self.resolve(point)
            if target != left:
                self._directory.commit({"op": "revert", "point": target})
            return left

    def forget(self, id: str, *, cascade: bool = False) -> Forgotten:
        """Erase a write on every path, and every state that was computed from it.

        Later chained writes that cannot be replayed stop this, unless `cascade` erases them too.
        """
        with self._open() as history:
            dependents = history.dependents(self._node(id).id)
            lost = [node.id for node in dependents if not node.replayable]
            if lost and not cascade:
                raise DependentsError(id, lost)
            result = Forgotten([id, *lost], [node.id for node in dependents if node.replayable])

            def erase() -> None:
                with self._open() as latest:  # on a second try, this completes a committed first one
                    if not latest.nodes[id].forgotten:
                        self._directory.commit({"op": "forget", "ids": result.erased, "stale": result.stale})

            self._directory.root.with_reserve(erase)
            return result

    def tombstones(self) -> list[Tombstone]:
        """The forgotten writes, in the order in which they were written."""
        with self._open() as history:
            nodes = history.nodes.values()
            return [Tombstone(n.id, datetime.fromisoformat(n.forgotten)) for n in nodes if n.forgotten]

    @contextmanager
    def _open(self) -> Iterator[History]:
        with explained(self._directory.path), self._directory.opened():
            yield self._checked()

    def _checked(self) -> History:
        history = self._directory.history
        if not history.seq and self._given is None:
            with explained(self._directory.root.path):
                raise no_such_session(self._directory.root, self.name)
        if history.seq and history.binding not in (self._given, self._found):
            raise BindingError(
                f"Session {self.name!r} was created for another model or other settings after it was "
                "opened here. Open it again with that model, or use another session."
            )
        return history

    def _created(self) -> History:
        if not self._directory.history.seq:
            self._directory.create(self.name, self._given)
        return self._checked()

    def _node(self, id: str) -> Node:
        node = self._directory.history.nodes.get(id)
        if node is None:
            raise NotFoundError(f"Session {self.name!r} has no write {id!r}. Its log lists the ids.")
        if node.forgotten:
            raise NotFoundError(f"Write {id} is already forgotten. The log lists the writes that remain.")
        return node

    def _describe(self, node: Node, in_force: bool) -> Write:
        return _as_write(node, self._directory.details(node), in_force)

    def _require_chain(self, chain: list[str], after: list[str] | None) -> None:
        if chain != list(after or []):
            raise StaleError(
                f"The chained writes of session {self.name!r} changed while a new state was being "
                "computed from them, so it was not kept. Try again."
            )


def _encode(details: Json) -> bytes:
    return json.dumps(details, ensure_ascii=False).encode(errors="surrogatepass")


def _as_write(node: Node, details: Json, in_force: bool) -> Write:
    content = {key: details[key] for key in ("source", "text", "tokens", "meta")}
    time = datetime.fromisoformat(node.time)
    return Write(node.id, node.kind, time, **content, in_force=in_force, replayable=node.replayable)


def _as_snapshot(history: History, name: str) -> Snapshot:
    point, time = history.snapshots[name]
    return Snapshot(name, history.surviving(point), datetime.fromisoformat(time))
