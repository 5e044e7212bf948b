"""Which tensors go into which files, under which names and with which metadata."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ckptio._convert.copies import grouped
from ckptio._convert.headers import fit_headers
from ckptio._convert.target import Target
from ckptio._core.caching import cached_attribute
from ckptio._core.dtypes import FLOAT32
from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._core.nodes import Map, Node, first_names
from ckptio._core.notes import Note, noted
from ckptio._core.options import Options
from ckptio._formats.base import Entry, Metadata, Writer, check_name_and_rank, storable_metadata
from ckptio._formats.registry import DEFAULT, writer_for
from ckptio._ops import casting
from ckptio._ops.table import by_product
from ckptio._records.spec import Family, Task
from ckptio._repo import filenames
from ckptio._repo.loaders import Loader, loader_of
from ckptio._repo.metadata import has_hashes, without_hashes
from ckptio._repo.model import Component, Model
from ckptio._repo.training import is_training_state


def told_apart(family: Family, files: Iterable[str]) -> Family:
    """The family, with an index if a loader that globs would otherwise take more of the output's `files`."""
    default = writer_for(DEFAULT)
    if (family.folder, family.stem, family.variant, family.extension) != (
        "",
        default.stem,
        "",
        default.extension,
    ):
        return family
    beside = {file for file in files if "/" not in file and file.endswith(family.extension)}
    return replace(family, needs_index=bool(beside.difference(family.files)))


@dataclass
class Sharder:
    """Lays out one component of a model. `notes` gets what there is to say of that."""

    model: Model
    component: Component
    nodes: Mapping[str, Node]
    target: Target
    options: Options
    notes: list[Note]

    @property
    def _writer(self) -> Writer:
        return writer_for(self.target.format)

    def _in_writers_types(self) -> Mapping[str, Node]:
        """Undo the cast of the tensors that the format's loaders take only in float32."""
        nodes, dtype, writer = self.nodes, self.model.dtype, self._writer
        if dtype is None or dtype is FLOAT32:
            return nodes
        if names := [
            n for n, node in nodes.items() if node.dtype is dtype and writer.needs_float32(n, node.shape)
        ]:
            text = f"{self.target.format} needs {quote_list(names)} in float32, so the cast spares them"
            self.notes.append(noted("cast-keeps-float32", text, names))
        return {**nodes, **{name: casting.cast(name, casting.uncast(nodes[name]), FLOAT32) for name in names}}

    def _ties_to_drop(self, nodes: Mapping[str, Node]) -> dict[str, str]:
        tied = first_names(nodes) if self.options.ties == "drop" else {}
        if tied and (self.component.config.value or {}).get("tie_word_embeddings") is False:
            text = f"kept the tied tensors {quote_list([*tied])}, as the config has tie_word_embeddings false"
            self.notes.append(noted("ties-kept", text, tied))
            return {}
        text = f"dropped the tied tensors {quote_list(list(tied))}, and recorded them in the metadata"
        self.notes += [noted("ties-dropped", text, tied)] if tied else []
        return tied

    def _metadata(self, nodes: Mapping[str, Node], dropped: Mapping[str, str]) -> Metadata:
        given, stored = self.model.metadata, self.component.stored
        metadata, lost = storable_metadata(self._writer, replace(given, values={**given.values, **dropped}))
        if lost and stored and len(nodes) < len(stored.contents.tensors):
            # An optimizer's settings are no loss where its tensors are left out too.
            tops = {name.partition(".")[0] for name in nodes}
            dispensable = {key for key in lost if any(map(is_training_state, key.split(".")))}
            lost = [key for key in lost if key.partition(".")[0] in tops or key not in dispensable]
        text = f"{self.target.format} cannot hold the metadata {quote_list(lost)}, which is left out"
        self.notes += [noted("metadata-left-out", text, lost)] if lost else []
        if any(type(node) is Map for node in nodes.values()):
            metadata = self._writer.describe(metadata, list(nodes.values()))
        is_explained = any(note.code == "no-architecture" for note in self.notes)
        if not is_explained and (problem := self._writer.unloadable(metadata)):
            # Tensors with no config are no model that anybody expects to run.
            is_model = "model_type" in (self.component.config.readable or ())
            doubt = noted("no-architecture", problem, remedy="only `convert` maps a model, and one at a time")
            self.notes.append(doubt if is_model else noted("plain-container", problem))
        return metadata

    @cached_attribute
    def _loader(self) -> Loader | None:
        return loader_of(self.component, self.nodes.keys())

    def _stem(self) -> str:
        """The output's name, as the repo's own loader looks for it."""
        if (loader := self._loader) is None:
            return self._writer.stem
        return loader.stem_in_place_of(self._writer.stem)

    def _most_bytes(self) -> int | None:
        """The most tensor data in one shard, or None if there must be only one."""
        if self.target.is_file or not self._writer.sharded:
            return None
        if self._loader is None or self._loader.reads_shards:
            return self.options.max_shard_size
        if sum(node.nbytes for node in self.nodes.values()) > self.options.max_shard_size:
            text = f"the weights are written as one file, since {self._loader.name} reads no shards of them"
            self.notes.append(noted("adapter-unsharded", text))
        return None

    def _filled(self, nodes: Mapping[str, Node], most: int | None) -> tuple[list[list[Entry]], bool]:
        """Shards filled in order, and whether any has scales, which stay with their codes."""
        writer, stored = self._writer, self.component.stored
        stored_names = stored.contents.tensors if stored and stored.format == self.target.format else {}
        scales: set[Node] = set()
        shards: list[list[Entry]] = [[]]
        homes: dict[Node, list[Entry]] = {}
        size = 0
        for name, node in nodes.items():
            entry = Entry(name, node)
            if not name.isascii() and name.encode(errors="replace").decode() != name:
                raise PlanError(f"the name {quote(name)} is not valid Unicode: change it with --rename")
            writer.check(entry)
            if name not in stored_names:
                writer.check_new_name(name)
            check_name_and_rank(name, node.shape, self.model.limits)
            if writer.shares_ties and node in homes:
                homes[node].append(entry)
                continue
            own_scales = by_product(node)
            scales.update([own_scales] if own_scales else ())
            needed = node.nbytes + (own_scales.nbytes if own_scales else 0)
            if most is not None and size and size + needed > most and not (scales and node in scales):
                shards.append([])
                size = 0
            shards[-1].append(entry)
            size += node.nbytes
            if writer.shares_ties and node.nbytes:
                homes[node] = shards[-1]
        return shards, bool(scales)

    def _without_stale_hashes(self, metadata: Metadata, shards: Sequence[Sequence[Entry]]) -> Metadata:
        if not ((stored := self.component.stored) and has_hashes(metadata)):
            return metadata
        is_one_file = len(shards) == len(stored.files) == 1 and stored.format == self.target.format
        tensors = stored.contents.tensors
        is_same = is_one_file and [(entry.name, entry.node) for entry in shards[0]] == list(tensors.items())
        return metadata if is_same else without_hashes(metadata, stored.contents.metadata)

    def lay_out(self, folder: str, *, beside_source: bool, is_fed: bool) -> tuple[Family | None, list[Task]]:
        """The family of files in `folder`, unless the target is one file, and a task for each shard."""
        writer, most = self._writer, self._most_bytes()
        nodes = self.nodes if is_fed else self._in_writers_types()
        dropped = self._ties_to_drop(nodes)
        metadata = self._metadata(nodes, dropped)
        kept = {name: node for name, node in nodes.items() if name not in dropped} if dropped else nodes
        filled, has_scales = self._filled(kept, most)
        regroups = writer.may_regroup and not (is_fed or has_scales)
        ordered = [grouped(each) if regroups else each for each in filled]
        metadata = self._without_stale_hashes(metadata, ordered)
        shards = fit_headers(writer, ordered, metadata, self.model.limits, may_cut=most is not None)
        name, family = self.component.stored and self.component.stored.name, None
        if not self.target.is_file:
            variant = name.variant if name and name.is_conventional else ""
            variant = filenames.variant_after_cast(variant, self.model.dtype) if self.model.dtype else variant
            naming = folder, self._stem(), variant, writer.extension
            family = Family(*naming, len(shards), writer.indexed, beside_source)
        files, total = family.files if family else [self.target.location.name], sum(map(len, shards))
        return family, [
            Task(file, self.target.format, shard, metadata, number, len(shards), total)
            for number, (file, shard) in enumerate(zip(files, shards), 1)
        ]
