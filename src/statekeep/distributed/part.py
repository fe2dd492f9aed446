"""A rank's side of a joint save: what it holds, and its replies to rank 0. Nothing here sends or writes anything."""

import dataclasses
from collections.abc import Hashable, Mapping

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from statekeep.distributed import fingerprints, messages, optimizers, schedulers
from statekeep.distributed.messages import NOT_WRITTEN, Answer, Offer, Order, Reply, Report
from statekeep.errors import UnsupportedValueError, printable
from statekeep.native import manifest, tree_json
from statekeep.native.folder_writer import WrittenFile
from statekeep.native.manifest import ArrayRecord, Manifest
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.dtypes import NDArray
from statekeep.snapshot.ranks import Described, Role
from statekeep.snapshot.tree import Branch, Node, Snapshot


def is_per_rank(leaf: Node) -> bool:
    return type(leaf) is Branch and leaf.kind == "ranks"


def encoded_value(leaf: Node) -> bytes:
    """Of a plain value or an empty branch."""
    return msgspec.json.encode(tree_json.encode(leaf, id))


class Contents:
    """A tree's entries, sorted into the kinds that a joint save treats differently."""

    def __init__(self, tree: Node) -> None:
        self.leaves = trees.shared_leaves(tree)
        self.shared: dict[Array, str] = {}
        self.per_rank: dict[str, Branch] = {}
        self.values: dict[str, Node] = {}
        for name, leaf in self.leaves.items():
            if type(leaf) is Array:
                self.shared.setdefault(leaf, name)
            else:
                (self.per_rank if is_per_rank(leaf) else self.values)[name] = leaf


class Part:
    """This rank's state while the save is planned."""

    def __init__(self, snapshot: Snapshot, *, is_alone: bool = False) -> None:
        self._describe = snapshot.describe or (lambda _: Described(Role.LOOSE))
        self._is_alone = is_alone
        self._earlier_names: dict[Array, str] = {}
        self._fingerprints: dict[int, tuple[list[Array], NDArray]] = {}
        """By set: its arrays, and their fingerprints with a row for each box."""
        self._take(dataclasses.replace(snapshot, describe=None))

    def _take(self, snapshot: Snapshot) -> None:
        self.snapshot, self.contents = snapshot, Contents(snapshot.tree)
        per_rank = self.contents.per_rank
        self._per_rank_arrays = trees.arrays(
            snapshot.tree if is_per_rank(snapshot.tree) else Branch("dict", {**per_rank})
        )
        for array, name in self._per_rank_arrays.items():
            if array.boxes is not None:
                raise UnsupportedValueError(f"{printable(name)} is sharded, so it needs no PerRank.")

    def offer(self) -> Offer:
        cuts: dict[Hashable, int] = {}
        boxes: list[tuple[Box, ...] | None] = []
        cut_of = []
        for array in self.contents.shared:
            held = array.boxes
            if (key := None if held is None else (array.shape, held)) not in cuts:
                cuts[key] = len(boxes)
                boxes.append(held)
            cut_of.append(cuts[key])
        offer = Offer(0, 0, {}, boxes, np.array(cut_of, np.uint32).tobytes(), len(self._per_rank_arrays))
        if not self._is_alone:
            offer.outline_hash = self._outline_hash()
            offer.values_hash = xxh3_64_intdigest(encoded_value(Branch("list", dict(enumerate(self._values())))))
            found = optimizers.find(self.snapshot.tree).items()
            offer.optimizer_hashes = {name: _hash(optimizers.names_by_group(branch)) for name, branch in found}
        return offer

    def _values(self) -> list[Node]:
        return list(self.contents.values.values())

    def _outline_hash(self) -> int:
        contents = self.contents
        ties = [contents.shared.get(leaf) if type(leaf) is Array else None for leaf in contents.leaves.values()]
        forms = [(array.dtype.str, array.dtype.name, array.shape) for array in contents.shared]
        return _hash((list(contents.leaves), ties, forms, list(contents.per_rank), self.on_device()))

    def on_device(self) -> list[int]:
        return [index for index, array in enumerate(self.contents.shared) if fingerprints.is_on_device(array)]

    def reply(self, answer: Answer) -> Reply:
        match answer:
            case messages.AskForOptimizers(names):
                found = optimizers.find(self.snapshot.tree) if names else {}
                items = {name: schedulers.items_by_group(self.snapshot.tree, found, name) for name in names}
                return messages.Optimizers({name: optimizers.outline_of(found[name], items[name]) for name in names})
            case messages.AskForOutline(is_asked):
                return self.outline() if is_asked else messages.Nothing()
            case messages.Adjust():
                self._adjust(answer)
                return self.offer()
            case messages.Compare():
                return self._compare(answer)
            case messages.AskForDetails(sets):
                asked = {number: self._fingerprints[number] for number in sets}
                return messages.Details(
                    {number: found.tobytes() for number, (_, found) in asked.items()},
                    {number: list(map(self._describe_array, arrays)) for number, (arrays, _) in asked.items()},
                )
        raise AssertionError(answer)

    def without_per_rank_state(self) -> Snapshot:
        """Its arrays have no pieces, so it keeps none of the program's memory alive."""
        empty = {name: Branch("ranks", {}, branch.attrs) for name, branch in self.contents.per_rank.items()}
        return dataclasses.replace(self.snapshot, tree=_without_pieces(trees.replaced(self.snapshot.tree, empty)))

    def outline(self) -> messages.Outline:
        fields, _ = manifest.describe(dataclasses.replace(self.without_per_rank_state(), metadata={}))
        return messages.Outline(msgspec.json.encode(Manifest(**fields)), self.on_device())

    def _adjust(self, adjust: messages.Adjust) -> None:
        self._earlier_names = self.contents.shared | self._earlier_names
        found, leaves = optimizers.find(self.snapshot.tree), self.contents.leaves
        nodes: dict[str, Node] = {
            name: optimizers.renumbered(found[name], numbers) for name, numbers in adjust.optimizers.items()
        }
        nodes |= schedulers.renumbered(self.snapshot.tree, found, {n: at.groups for n, at in adjust.optimizers.items()})
        for name in adjust.untie:
            if type(array := leaves.get(name)) is Array:
                nodes[name] = Array(array.dtype, array.shape, array.pieces, array.kind)
        self._take(dataclasses.replace(self.snapshot, tree=trees.replaced(self.snapshot.tree, nodes)))

    def _describe_array(self, array: Array) -> Described:
        return self._describe(self._earlier_names.get(array) or self.contents.shared[array])

    def _compare(self, compare: messages.Compare) -> messages.Fingerprints:
        arrays, set_of = list(self.contents.shared), np.frombuffer(compare.set_of, np.int32).tolist()
        sets: dict[int, list[Array]] = {}
        for index in np.frombuffer(compare.order, np.uint32).tolist():
            if set_of[index] >= 0:
                sets.setdefault(set_of[index], []).append(arrays[index])
        through_host = {arrays[index] for index in compare.through_host}
        found = fingerprints.of_boxes([array for members in sets.values() for array in members], through_host)
        for number, members in sets.items():
            self._fingerprints[number] = members, np.array([found[array] for array in members], np.uint64).T
        by_set = self._fingerprints.items()
        return messages.Fingerprints({n: [xxh3_64_intdigest(row.tobytes()) for row in rows] for n, (_, rows) in by_set})

    def follow(self, order: Order) -> "tuple[Receipt, list[dict[str, Array]]]":
        """Also returns what to write: by name, the first box of each array, then the second, and so on."""
        shared = self.contents.shared
        parts: list[dict[str, Array]] = [{} for _ in range(max(1, len(order.writes) // max(1, len(shared))))]
        boxes: list[dict[str, Box]] = [{} for _ in parts]
        for index, (array, name) in enumerate(shared.items()):
            if 1 in (writes := order.writes[index :: len(shared)]):
                for number, box in enumerate(array.local_parts()):
                    if writes[number]:
                        parts[number][name] = box
                for number, place in enumerate(array.boxes or ()):
                    if writes[number]:
                        boxes[number][name] = place
        parts[0] |= {name: array for array, name in self._per_rank_arrays.items() if array.nbytes}
        numbers = {array: number for number, array in enumerate(self._per_rank_arrays, order.first_number)}
        values = self.contents.values if order.sends_values else {}
        receipt = Receipt(
            shared=list(shared.values()),
            per_rank_arrays=[manifest.record_of(*pair) for pair in self._per_rank_arrays.items()],
            per_rank_trees={
                name: msgspec.json.encode(tree_json.encode(child, numbers.__getitem__))
                for name, branch in self.contents.per_rank.items()
                for child in branch.items.values()
            },
            values=list(map(encoded_value, values.values())),
            in_objects=bytes(self._describe(name).role is not Role.LOOSE for name in values),
            boxes=boxes,
            nbytes=sum(array.nbytes for array in (*shared, *self._per_rank_arrays)),
        )
        return receipt, parts


@dataclasses.dataclass(frozen=True)
class Receipt:
    """All that a rank's report needs of its state, with none of the program's memory."""

    shared: list[str]
    """The arrays' names."""
    per_rank_arrays: list[ArrayRecord]
    per_rank_trees: dict[str, bytes]
    values: list[bytes]
    in_objects: bytes
    boxes: list[dict[str, Box]]
    """Where the first box of each sharded array lies, the second, and so on. There is one dict at least."""
    nbytes: int

    def report(self, written: list[WrittenFile], with_nan: list[str], *, may_have_diverged: bool = False) -> Report:
        file_of: Mapping[tuple[int, str], int] = {
            (file.part, name): number for number, file in enumerate(written) for name in file.names
        }
        shared = [file_of.get((box, name), NOT_WRITTEN) for box in range(len(self.boxes)) for name in self.shared]
        return Report(
            files=[file.record for file in written],
            file_of_shared=np.array(shared, np.int16).tobytes(),
            per_rank_trees=self.per_rank_trees,
            per_rank_arrays=self.per_rank_arrays,
            file_of_per_rank=[file_of.get((0, array.name), NOT_WRITTEN) for array in self.per_rank_arrays],
            values=self.values,
            in_objects=self.in_objects,
            with_nan=with_nan,
            may_have_diverged=may_have_diverged,
        )


def _without_pieces(tree: Node) -> Node:
    return trees.map_arrays(tree, lambda array: Array(array.dtype, array.shape, (), array.kind))


def _hash(value: object) -> int:
    return xxh3_64_intdigest(ascii(value).encode())
