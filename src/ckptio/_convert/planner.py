"""From a checkpoint and a target to the files to write. Everything that can be refused is refused here."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field

from msgspec.structs import replace

from ckptio._checkpoint.catalog import first_names
from ckptio._checkpoint.state import State
from ckptio._convert import safety
from ckptio._convert.copies import grouped
from ckptio._convert.extras import literal
from ckptio._convert.hashing import byte_range
from ckptio._convert.headers import fit_headers
from ckptio._convert.spec import Extra, Family, Settings, Spec, Task, writer_for
from ckptio._convert.target import Target
from ckptio._formats.base import Entry, Metadata, check_name_and_rank, storable_metadata
from ckptio._model.collector import collector_paused
from ckptio._model.errors import ArgumentError, PlanError, error_prefix, quote, quote_list
from ckptio._model.nodes import Node
from ckptio._repo import filenames, sidecars
from ckptio._repo.config import check_unquantised, rewritten
from ckptio._repo.origin import CONFIG, Model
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

    @collector_paused()
    def spec(self, nodes: Mapping[str, Node]) -> Spec:
        """`nodes` are the checkpoint's, ready to read."""
        check_ties(self.ties)
        if not nodes:
            raise PlanError("there are no tensors to convert")
        folder = self.target.folder
        self.protected += safety.source_locations(list(nodes.values()))
        if self.state.cast_to:
            self._check_cast()
        parts = self._components(nodes)
        tasks: list[Task] = []
        families: list[Family] = []
        for component, (own, tensors) in parts.items():
            shards, metadata = self._shards(own, tensors)
            family = None if self.target.is_file else self._family(component, own, len(shards))
            families += [family] if family else []
            total = sum(map(len, shards))
            tasks += [
                Task(file, self.target.format, shard, metadata, number, len(shards), total)
                for number, (file, shard) in enumerate(
                    zip(family.files if family else [self.target.location.name], shards), 1
                )
            ]
        extras, left_out = self._other_files({component: own for component, (own, _) in parts.items()})
        spec = Spec(
            self.state.url,
            self.target.location.url,
            folder.url,
            self.settings,
            tuple(tasks),
            tuple(families),
            tuple(extras),
            left_out,
            tuple(dict.fromkeys(self.notes)),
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

    def _check_cast(self) -> None:
        models: list[Model | None] = [*self.state.models.values()] or [None]
        for model in models:
            with error_prefix(model.folder.url) if model else nullcontext():
                check_unquantised(self.state.config_of(model), "convert it without --cast")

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
            self.notes.append(
                f"no tensors are left for {quote_list(missing)}, so the pipeline will not load whole"
            )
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

    def _shards(
        self, model: Model | None, nodes: Mapping[str, Node]
    ) -> tuple[list[tuple[Entry, ...]], Metadata]:
        """Filled greedily, in order; a tensor is never split."""
        writer, dropped = writer_for(self.target.format), self._drop_ties(model, nodes)
        given = self.state.metadata
        metadata, lost = storable_metadata(writer, replace(given, values=given.values | dropped))
        if lost:
            self.notes.append(
                f"{self.target.format} cannot hold the metadata {quote_list(lost)}, which is left out"
            )
        most = self.max_shard_size if writer.sharded and not self.target.is_file else None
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
            check_name_and_rank(name, node.shape, self.settings.limits)
            if writer.shares_ties and node in homes:
                homes[node].append(entry)
                continue
            if most is not None and size and size + node.nbytes > most:
                shards.append([])
                size = 0
            shards[-1].append(entry)
            size += node.nbytes
            if writer.shares_ties and node.nbytes:
                homes[node] = shards[-1]
        regroup = writer.may_regroup and not self.in_given_order
        ordered = [grouped(shard) if regroup else shard for shard in shards]
        return fit_headers(
            writer, ordered, metadata, self.settings.limits, may_cut=most is not None
        ), metadata

    def _is_beside_source(self, folder: Location) -> bool:
        parents = {source.parent.url: source.parent for source in self.protected}
        return bool(folder.identities() & safety.identities(parents.values()))

    def _family(self, component: str, model: Model | None, count: int) -> Family:
        """Loaders look for adapters, diffusers models and variants under their own names."""
        writer, name = writer_for(self.target.format), model.name if model else None
        stem = (
            name.stem
            if name and name.stem in (filenames.ADAPTER_STEM, "diffusion_pytorch_model")
            else writer.stem
        )
        variant = name.variant if name and name.is_conventional else ""
        beside = self._is_beside_source(self.target.folder / component)
        return Family(component, stem, variant, writer.extension, count, writer.indexed, beside)

    def _other_files(self, models: Mapping[str, Model | None]) -> tuple[list[Extra], dict[str, str]]:
        """`models` has the source of each output model, by its folder."""
        state, folder = self.state, self.target.folder
        if self.target.is_file:
            if state.own_config is not None:
                self.notes.append(
                    "the destination is one file, so the config is not written: end it with '/'"
                )
            return [], {}
        origin = state.origin if any(models.values()) else None
        in_place = origin is not None and bool(folder.identities() & origin.folder.identities())
        found = sidecars.Sidecars({}, {})
        if origin and origin.is_repo and not in_place:
            found = sidecars.collect(origin, folder)
        extras = {path: Extra(path, byte_range(file, 0, file.size)) for path, file in found.files.items()}
        if unread := [file for file, reason in found.left_out.items() if reason == sidecars.UNREADABLE]:
            self.notes.append(f"left out {quote_list(unread)}: {sidecars.UNREADABLE}")
        self.protected += [file.location for file in found.files.values()]
        for component, model in models.items():
            path = f"{component}/{CONFIG}".removeprefix("/")
            if config := self._new_config(model, is_kept=in_place or bool(origin and origin.is_repo)):
                extras[path] = literal(path, config)
                self.protected += [model.folder / CONFIG] if model else []
        return list(extras.values()), found.left_out

    def _new_config(self, model: Model | None, *, is_kept: bool) -> bytes | None:
        """`is_kept` says that the source's own config.json will be at the destination unless replaced."""
        if self.state.own_config is None and not (self.state.cast_to and is_kept):
            return None
        return rewritten(self.state.config_of(model), model.config if model and is_kept else None)
