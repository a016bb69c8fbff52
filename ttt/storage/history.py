"""A session's tree of writes, as its journal entries add up to it. No file is touched here."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ttt.storage.values import Json, Kind

CLEAN, NOW = "clean", "now"
SUFFIXES = {"details": "json", "payload": "payload.safetensors", "state": "state.safetensors"}


def write_file_name(id: str, seq: int, role: str) -> str:
    """The entry's number is in the name, so a replacement never overwrites the file still in force."""
    return f"{id}.{seq}.{SUFFIXES[role]}"


@dataclass(slots=True, eq=False, repr=False)
class Node:
    id: str
    kind: Kind
    time: str
    parent: str  # the point that it was written at
    base: str  # the last chained write in force at that point, or "clean"
    files: dict[str, tuple[str, str]] = field(default_factory=dict)  # role -> (file name, digest)
    forgotten: str | None = None  # when

    @property
    def replayable(self) -> bool:
        return self.kind == "records" or "payload" in self.files


class History:
    """The result of the first `seq` entries, the last of which has the chain hash `hash`."""

    def __init__(self) -> None:
        self.seq, self.hash = 0, ""
        self.name = ""
        self.binding: Json = {}
        self.head = CLEAN
        self.nodes: dict[str, Node] = {}  # oldest first, forgotten ones included
        self.snapshots: dict[str, tuple[str, str]] = {}  # name -> (point, time)
        self._spare: set[str] = set()  # writes whose state is kept although a replay could rebuild it

    def apply(self, entry: Json) -> list[str]:
        """Take in the next entry, and return the names of the files that it makes obsolete.

        An entry of an unknown kind raises NotImplementedError.
        """
        self.seq += 1
        match entry["op"]:
            case "create":
                self.name, self.binding = entry["name"], entry["binding"]
            case "write":
                node = Node(entry["id"], entry["kind"], entry["time"], self.head, self.last_chained(self.head))
                self.nodes[node.id], self.head = node, node.id
                return self._attach(node, entry["files"])
            case "replay":
                return self._attach(self.nodes[entry["id"]], entry["files"])
            case "snapshot":
                self.snapshots[entry["name"]] = entry["point"], entry["time"]
            case "revert":
                self.head = entry["point"]
            case "drop":
                return self._detach(entry["ids"], ["state"])
            case "forget":
                for id in entry["ids"]:
                    self.nodes[id].forgotten = entry["time"]
                return self._detach(entry["ids"], SUFFIXES) + self._detach(entry["stale"], ["state"])
            case unknown:
                raise NotImplementedError(unknown)
        return []

    def surviving(self, point: str) -> str:
        """`point`, or its nearest ancestor that is not forgotten."""
        while point != CLEAN and self.nodes[point].forgotten:
            point = self.nodes[point].parent
        return point

    def last_chained(self, point: str) -> str:
        """The last chained write in force at `point`, or "clean"."""
        while point != CLEAN and (self.nodes[point].forgotten or self.nodes[point].kind != "chained"):
            point = self.nodes[point].base
        return point

    def in_force(self, point: str) -> list[str]:
        """The writes in force at `point`, oldest first."""
        ids = []
        while (point := self.surviving(point)) != CLEAN:
            ids.append(point)
            point = self.nodes[point].parent
        return ids[::-1]

    def chain(self, point: str) -> list[str]:
        """The chained writes in force at `point`, oldest first."""
        ids = []
        while (point := self.last_chained(point)) != CLEAN:
            ids.append(point)
            point = self.nodes[point].base
        return ids[::-1]

    def dependents(self, id: str) -> list[Node]:
        """The chained writes, on every path, that were computed from write `id`. Oldest first."""
        if self.nodes[id].kind != "chained":
            return []
        tainted, found = {id}, []
        for node in self.nodes.values():
            if node.kind == "chained" and node.base in tainted:
                tainted.add(node.id)
                found.append(node)
        return [node for node in found if not node.forgotten]

    def needed_states(self) -> set[str]:
        """The chained writes whose state the head and the snapshots use."""
        points = [self.head, *(point for point, _ in self.snapshots.values())]
        return {self.last_chained(point) for point in points}

    def unneeded_states(self) -> list[str]:
        return sorted(self._spare - self.needed_states()) if self._spare else []

    def living(self) -> Iterator[Node]:
        return (node for node in self.nodes.values() if not node.forgotten)

    def file_names(self) -> set[str]:
        return {name for node in self.nodes.values() for name, _ in node.files.values()}

    def _attach(self, node: Node, digests: dict[str, str]) -> list[str]:
        replaced = [node.files[role][0] for role in digests if role in node.files]
        for role, digest in digests.items():
            if role not in SUFFIXES:
                raise NotImplementedError(role)
            node.files[role] = write_file_name(node.id, self.seq, role), digest
        if "state" in node.files and node.replayable:
            self._spare.add(node.id)
        return replaced

    def _detach(self, ids: list[str], roles: Iterable[str]) -> list[str]:
        self._spare.difference_update(ids)
        nodes = [self.nodes[id] for id in ids]
        return [node.files.pop(role)[0] for node in nodes for role in roles if role in node.files]
