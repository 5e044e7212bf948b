"""From a checkpoint and a target to the files to write. Everything that can be refused is refused here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ckptio._checkpoint import casting
from ckptio._checkpoint.catalog import first_names
from ckptio._checkpoint.state import State
from ckptio._convert import safety
from ckptio._convert.companions import Companions, companions
from ckptio._convert.copies import grouped
from ckptio._convert.headers import fit_headers
from ckptio._convert.review import review, uncast
from ckptio._convert.source_crcs import crcs_by_shard
from ckptio._convert.spec import Family, Settings, Spec, Task, writer_for
from ckptio._convert.target import Target
from ckptio._formats.base import Entry, Metadata, check_name_and_rank, storable_metadata
from ckptio._model.collector import collector_paused
from ckptio._model.doubts import Doubt, doubts_among, refuse_doubts
from ckptio._model.dtypes import FLOAT32
from ckptio._model.errors import ArgumentError, PlanError, quote, quote_list
from ckptio._model.nodes import Map, Node
from ckptio._ops.table import by_product
from ckptio._repo import filenames, neighbours, soundness
from ckptio._repo.metadata import has_hashes, without_hashes
from ckptio._repo.origin import Model
from ckptio._repo.training import is_training_state
from ckptio._storage.store import Location


def check_ties(ties: str) -> None:
    if ties not in ("copy", "drop"):
        raise ArgumentError(f"ties is 'copy' or 'drop', not {ties!r}")


@dataclass
class Planner:
    state: State
    target: Target
    settings: Settings
    max_shard_size: int
    ties: str = "copy"
    in_given_order: bool = False
    """The data will arrive in the checkpoint's order, and cannot be fetched in another."""
    protected: list[Location] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    nested: Collection[str] = ()
    """The paths in the repo that other jobs convert."""

    @collector_paused()
    def spec(self, nodes: Mapping[str, Node]) -> Spec:
        """`nodes` are the checkpoint's, ready to read."""
        check_ties(self.ties)
        if not nodes:
            raise PlanError("there are no tensors to convert")
        folder = self.target.folder
        self.protected += safety.source_locations(list(nodes.values()))
        kinds = neighbours.kinds_in(self.state.origin) if self.state.origin else {}
        self.notes += review(self.state, kinds, is_file=self.target.is_file)
        parts = self._components(self._in_writers_types(nodes))
        tasks: list[Task] = []
        families: list[Family] = []
        for component, (own, tensors) in parts.items():
            shards, metadata = self._shards(own, tensors)
            family = None if self.target.is_file else self._family(component, own, tensors, len(shards))
            families += [family] if family else []
            total = sum(map(len, shards))
            tasks += [
                Task(file, self.target.format, shard, metadata, number, len(shards), total)
                for number, (file, shard) in enumerate(
                    zip(family.files if family else [self.target.location.name], shards), 1
                )
            ]
        others = Companions([], {}, [], [])
        if families:
            outputs = {family: parts[family.folder][0] for family in families}
            others = companions(self.state, folder, self.target.format, outputs, kinds, self.nested)
        self.protected += others.read
        notes = sorted(dict.fromkeys([*self.notes, *others.notes]), key=lambda note: isinstance(note, Doubt))
        refuse_doubts(doubts_among(notes) if self.settings.strict else ())
        spec = Spec(
            self.state.url,
            self.target.location.url,
            folder.url,
            self.settings,
            tuple(tasks),
            tuple(families),
            tuple(others.extras),
            others.left_out,
            tuple(map(str, notes)),
            tuple(doubts_among(notes)),
            crcs_by_shard(tasks),
        )
        # An older file of the same family would have to be deleted.
        rivals = [
            folder / family.path(source.name)
            for family in families
            for source in self.protected
            if safety.is_same_family(family, source.name)
        ]
        safety.protect(self.protected, [*(folder / file for file in spec.files), *rivals])
        return spec

    def _components(self, nodes: Mapping[str, Node]) -> dict[str, tuple[Model | None, Mapping[str, Node]]]:
        """The tensors of each output model, by its folder."""
        origin = self.state.origin
        if origin is None or "" in origin.models or self.target.is_file:
            return {"": (origin.models.get("") if origin else None, nodes)}
        tensors: dict[str, dict[str, Node]] = {}
        for name, node in nodes.items():
            component, _, rest = name.partition(".")
            if component not in origin.models:
                self.notes.append(
                    "the names no longer start with the pipeline's components: writing one model"
                )
                return {"": (None, nodes)}
            tensors.setdefault(component, {})[rest] = node
        if self.state.own_config is not None:
            raise PlanError(
                "a pipeline has a config for each component, and cannot take a single one: "
                "convert one component at a time, with --subtree"
            )
        if missing := sorted(origin.models.keys() - tensors.keys()):
            doubt = f"no tensors are left for {quote_list(missing)}, so the pipeline will not load whole"
            self.notes.append(Doubt(doubt))
        return {component: (origin.models[component], each) for component, each in tensors.items()}

    def _drop_ties(self, model: Model | None, nodes: Mapping[str, Node]) -> dict[str, str]:
        tied = first_names(nodes) if self.ties == "drop" else {}
        if tied and (self.state.config_of(model) or {}).get("tie_word_embeddings") is False:
            self.notes.append(
                f"kept the tied tensors {quote_list(list(tied))}, as the config has tie_word_embeddings false"
            )
            return {}
        if tied:
            self.notes.append(
                f"dropped the tied tensors {quote_list(list(tied))}, and recorded them in the metadata"
            )
        return tied

    def _in_writers_types(self, nodes: Mapping[str, Node]) -> Mapping[str, Node]:
        """Undo the cast of the tensors that the format's loaders take only in float32."""
        writer, dtype = writer_for(self.target.format), self.state.cast_to
        if dtype is None or dtype is FLOAT32:
            return nodes
        names = [
            n for n, node in nodes.items() if node.dtype is dtype and writer.needs_float32(n, node.shape)
        ]
        if names:
            self.notes.append(
                f"{self.target.format} needs {quote_list(names)} in float32, so the cast spares them"
            )
        return {**nodes, **{name: casting.cast(name, uncast(nodes[name]), FLOAT32) for name in names}}

    def _metadata(
        self, model: Model | None, nodes: Mapping[str, Node], dropped: Mapping[str, str]
    ) -> Metadata:
        writer, given = writer_for(self.target.format), self.state.metadata
        metadata, lost = storable_metadata(writer, replace(given, values={**given.values, **dropped}))
        # An optimizer's settings are no loss where its tensors are left out too.
        tops = {name.partition(".")[0] for name in nodes} if lost else set()
        is_part = model is not None and len(nodes) < len(model.tensors)
        if lost := [
            key
            for key in lost
            if not is_part or key.partition(".")[0] in tops or not any(map(is_training_state, key.split(".")))
        ]:
            self.notes.append(
                f"{self.target.format} cannot hold the metadata {quote_list(lost)}, which is left out"
            )
        if any(type(node) is Map for node in nodes.values()):
            metadata = writer.describe(metadata, list(nodes.values()))
        self.notes += map(Doubt, writer.doubts(metadata))
        return metadata

    def _most_bytes(self, model: Model | None, nodes: Mapping[str, Node]) -> int | None:
        """In one shard."""
        if self.target.is_file or not writer_for(self.target.format).sharded:
            return None
        if self._stem(model, nodes) not in filenames.UNSHARDED_STEMS:
            return self.max_shard_size
        if sum(node.nbytes for node in nodes.values()) > self.max_shard_size:
            self.notes.append("the adapter is written as one file, since its loaders read no shards")
        return None

    def _keeps_the_data(self, model: Model, shards: Sequence[Sequence[Entry]]) -> bool:
        """Whether the output's data is the source's, byte for byte."""
        is_one_file = len(shards) == len(model.files) == 1 and model.format == self.target.format
        return is_one_file and [(entry.name, entry.node) for entry in shards[0]] == list(
            model.tensors.items()
        )

    def _shards(
        self, model: Model | None, nodes: Mapping[str, Node]
    ) -> tuple[list[tuple[Entry, ...]], Metadata]:
        """Filled greedily, in order. A tensor is never split, nor parted from the scales made with it."""
        writer, dropped = writer_for(self.target.format), self._drop_ties(model, nodes)
        metadata, most = self._metadata(model, nodes, dropped), self._most_bytes(model, nodes)
        stored_names = model.tensors if model and model.format == self.target.format else {}
        scales: set[Node] = set()
        shards: list[list[Entry]] = [[]]
        homes: dict[Node, list[Entry]] = {}
        size = 0
        for name, node in nodes.items():
            if name in dropped:
                continue
            entry = Entry(name, node)
            if not name.isascii() and name.encode(errors="replace").decode() != name:
                raise PlanError(f"the name {quote(name)} is not valid Unicode: change it with --rename")
            writer.check(entry)
            if name not in stored_names:
                writer.check_new_name(name)
            check_name_and_rank(name, node.shape, self.settings.limits)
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
        regroup = writer.may_regroup and not self.in_given_order and not scales
        ordered = [grouped(shard) if regroup else shard for shard in shards]
        if model and has_hashes(metadata) and not self._keeps_the_data(model, ordered):
            metadata = without_hashes(metadata, model.metadata)
        return fit_headers(
            writer, ordered, metadata, self.settings.limits, may_cut=most is not None
        ), metadata

    def _is_beside_source(self, folder: Location) -> bool:
        parents = {source.parent.url: source.parent for source in self.protected}
        return bool(folder.identities() & safety.identities(parents.values()))

    def _stem(self, model: Model | None, nodes: Mapping[str, Node]) -> str:
        """Loaders look for adapters, diffusers' models and Mistral's own layout under their own names."""
        stem = model.name.stem if model and model.name else ""
        if stem in (*filenames.UNSHARDED_STEMS, "diffusion_pytorch_model"):
            return stem
        is_native = (
            model and stem.partition(".")[0] == filenames.NATIVE_STEM and nodes.keys() <= model.tensors.keys()
        )
        if "peft_type" in (self.state.own_config or ()):
            return filenames.ADAPTER_STEM
        return filenames.NATIVE_STEM if is_native else writer_for(self.target.format).stem

    def _family(self, component: str, model: Model | None, nodes: Mapping[str, Node], count: int) -> Family:
        writer, name = writer_for(self.target.format), model.name if model else None
        variant = name.variant if name and name.is_conventional else ""
        if self.state.cast_to and (doubt := soundness.misnamed_variant(variant, nodes.values())):
            self.notes.append(
                Doubt(f"{doubt}: rename them, or load them with that variant and the right dtype")
            )
        beside = self._is_beside_source(self.target.folder / component)
        return Family(
            component, self._stem(model, nodes), variant, writer.extension, count, writer.indexed, beside
        )
