"""A model as a value: its weights, config and other files. An edit returns a new one."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptio._core.caching import cached_attribute
from ckptio._core.dtypes import DType
from ckptio._core.errors import NotFoundError, quote
from ckptio._core.limits import Limits
from ckptio._core.names import LazyText, missing
from ckptio._core.nodes import Map, Node, View
from ckptio._core.notes import Note
from ckptio._core.sizes import MIB
from ckptio._formats.base import Metadata
from ckptio._quant.scheme import FILES, Scheme, scheme_in
from ckptio._quant.values import AsStored, Values
from ckptio._quant.weights import Quantized, Scales, best
from ckptio._repo.config import Config, Json
from ckptio._repo.filenames import Role
from ckptio._repo.inputs import Input, WeightFiles
from ckptio._repo.prepare import prepare
from ckptio._storage.store import File, Location, Store

if TYPE_CHECKING:
    from ckptio._stream.pipeline import Filled


class Lacking(NotFoundError, AttributeError):
    """A checkpoint has no such part. So `hasattr` says, and tools that list its attributes go on."""


NO_METADATA = Metadata()
"""Stands where nobody set any, which lets a recipe's result inherit its source's."""


@dataclass(frozen=True)
class Component:
    """A part of a model that has a config of its own."""

    config: Config = field(default_factory=Config)
    stored: WeightFiles | None = None

    def scheme(self, files: "Files") -> Scheme | None:
        """How the config, or a file beside it that is still among the `files`, says that it is quantised."""
        if scheme := scheme_in(self.config.readable):
            return scheme
        return self.stored.scheme_beside if self.stored and files.dropped.isdisjoint(FILES) else None


class Lender(NamedTuple):
    """Another repo, which has files for the paths that the model's own lacks."""

    repo: Input
    outdated: frozenset[str]
    """The names of its files that are not true of the model."""

    @property
    def locations(self) -> list[Location]:
        """Those of the files at its top, whether or not the model takes them."""
        return [self.repo.folder / name for name in (self.repo.listing.files if self.repo.listing else ())]


@dataclass(frozen=True)
class Files:
    """How a model's other files differ from those of the repo that it was opened from."""

    lender: Lender | None = None
    replacing: Mapping[str, File] = field(default_factory=dict)
    dropped: frozenset[str] = frozenset()
    """The names of the files that an edit has made false."""
    superseded: frozenset[str] = frozenset()
    """The paths that a loader would mix with the `replacing` files. A folder's ends in "/"."""
    unused: Mapping[str, Role] = field(default_factory=dict)
    """What an adapter's folder has that the model does without, and why."""

    def after(self, base: "Files") -> "Files":
        """Both sets of changes, with these made last."""
        kept = {path: file for path, file in base.replacing.items() if not self.supersedes(path)}
        return Files(
            self.lender or base.lender,
            kept | dict(self.replacing),
            base.dropped | self.dropped,
            base.superseded | self.superseded,
            {**base.unused, **self.unused},
        )

    def supersedes(self, path: str) -> bool:
        return path in self.superseded or f"{path.partition('/')[0]}/" in self.superseded


class _AroundComponent(NamedTuple):
    """Implements `Surroundings` for one component."""

    component: Component
    files: Files
    metadata: Metadata

    def scheme(self) -> Scheme | None:
        return self.component.scheme(self.files)

    def config(self) -> Json | None:
        return self.component.config.value

    def other_schemes(self) -> Iterator[Scheme]:
        from ckptio._quant.settings import schemes_in_metadata

        yield from schemes_in_metadata(self.metadata.values)
        # A config that the user gave stands for all the files.
        stored, is_given = self.component.stored, self.component.config.given is not None
        if stored and not is_given and self.files.dropped.isdisjoint(FILES) and stored.scheme_beside:
            yield stored.scheme_beside

    def file_of_scales(self) -> str | None:
        return self.component.stored.file_of_scales if self.component.stored else None


def _schemes_of(components: Iterable[Component], files: Files) -> list[Scheme]:
    return [scheme for component in components if (scheme := component.scheme(files))]


def read_whole(limits: Limits, nodes: Mapping[str, Node]) -> dict[str, bytes]:
    from ckptio._stream.loading import load

    pieces: dict[str, list[bytes]] = {name: [] for name in nodes}
    with closing(load(prepare(nodes, limits))) as filled:
        for parts, buffer in filled:
            for part in parts:
                pieces[part.name].append(bytes(buffer[part.at : part.end]))
    return {name: b"".join(each) for name, each in pieces.items()}


@dataclass(frozen=True, eq=False)
class Model:
    """Models share the dicts in here, so nothing may change them or hand them to a user."""

    stored: dict[str, Node]
    """The tensors as a conversion would write them. `weights` is the dense model that they stand for."""
    limits: Limits
    stores: list[Store]
    components: Mapping[str, Component] = field(default_factory=lambda: {"": Component()})
    """The whole model's under "", and a pipeline's by their folders, which start their tensors' names."""
    metadata: Metadata = NO_METADATA
    files: Files = field(default_factory=Files)
    skipped: dict[str, str] = field(default_factory=dict)
    source: Input | None = None
    """Where it was opened. Its URL and its other files are the model's."""
    other_inputs: tuple[Input, ...] = ()
    """What else went into it, such as an adapter or the later sources of an average."""
    scales: tuple[Scales, ...] = ()
    """What knows the scales of tensors that are codes, even once those are left out or renamed."""
    dtype: DType | None = None
    """The type that a cast gave the whole model."""
    notes: tuple[Note, ...] = ()
    """What the edits so far have to tell whoever writes the result."""
    unedited: dict[str, Node] | None = None
    """The tensors before the user chose, renamed or replaced any, or set the config."""
    unrounded: Mapping[Node, Node] = field(default_factory=dict)
    """What a merge had before it rounded each of these to the base's type. A later edit starts from that."""
    as_stored: bool = False
    """Whether the user asked for the stored tensors, which are then its `values` too."""
    untouched: Mapping[Node, Node] = field(default_factory=dict)
    """The codes behind each tensor that is another model's quantised weight, just as that model gave it."""

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def url(self) -> str | None:
        return self.source.location.url if self.source else None

    @property
    def format(self) -> str | None:
        return next(iter(self.source.weights.values())).format if self.source else None

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (self.source, *self.other_inputs) if self.source else self.other_inputs

    @cached_attribute
    def is_edited(self) -> bool:
        """Whether its tensors, metadata or config are no longer those at its URL."""
        if self.source is None:
            return False
        opened = {name and f"{name}.": each.contents for name, each in self.source.weights.items()}
        if any(each.config.given is not None or each.config.edits for each in self.components.values()):
            return True
        if own := opened.get(""):
            pairs = [(self.stored, own.tensors), (self.metadata, own.metadata)]
            return any(now is not before and now != before for now, before in pairs)
        return self.stored != {
            p + name: node for p, each in opened.items() for name, node in each.tensors.items()
        }

    def computes(self, node: Node) -> bool:
        """Whether an edit gave this tensor its values, so that its name alone would mislead."""
        return isinstance(node, Map | View) and self.is_edited

    @property
    def config(self) -> Config:
        return self.components[""].config

    @property
    def is_pipeline(self) -> bool:
        return len(self.components) > 1

    def parts(self) -> Iterator[tuple[str, Component, Mapping[str, Node]]]:
        """Each component that has tensors, with the prefix of their names, and the tensors without it."""
        found: dict[str, dict[str, Node]] = {} if self.is_pipeline else {"": self.stored}
        for name, node in self.stored.items() if self.is_pipeline else ():
            folder, dot, rest = name.partition(".")
            folder, rest = (folder, rest) if folder and dot and folder in self.components else ("", name)
            found.setdefault(folder, {})[rest] = node
        return ((folder and f"{folder}.", self.components[folder], each) for folder, each in found.items())

    @property
    def schemes(self) -> list[Scheme]:
        return _schemes_of((component for _, component, _ in self.parts()), self.files)

    @cached_attribute
    def quantized(self) -> dict[str, Quantized]:
        """The tensors that are codes with scales of their own, by their stored names."""
        known = [each.weights for each in self.scales if each.weights]
        nodes = self.stored.items() if known else ()
        return {name: found for name, node in nodes if (found := best(each.get(node) for each in known))}

    @property
    def quantization(self) -> str | None:
        return next((each.method for each in self.schemes or self.quantized.values()), None)

    @cached_attribute
    def weights(self) -> Values:
        """The dense model that the stored tensors stand for."""
        return Values(self.stored, self.scales, partial(_schemes_of, self.components.values(), self.files))

    @cached_attribute
    def values(self) -> Values:
        """The tensors that the user sees."""
        return AsStored(self.stored) if self.as_stored else self.weights

    @cached_attribute
    def _index(self) -> tuple[list[str], list[int]]:
        """The stored names, and their places in alphabetical order."""
        names = list(self.stored)
        return names, sorted(range(len(names)), key=names.__getitem__)

    def starting_with(self, start: str) -> list[str]:
        """The stored names with this start, in their order. Taking each module in turn stays linear."""
        names, places = self._index

        def beginning(at: int) -> str:
            return names[at][: len(start)]

        low, high = bisect_left(places, start, key=beginning), bisect_right(places, start, key=beginning)
        return [names[at] for at in sorted(places[low:high])]

    def key_error(self, name: object) -> KeyError:
        """For a name that is not among the `values`."""
        if name in self.skipped:
            return KeyError(f"tensor {quote(str(name))} was skipped: {self.skipped[str(name)]}")
        if name in self.stored:
            return KeyError(
                f"{quote(str(name))} is a part of how a quantised weight is stored, and the checkpoint gives "
                "the weights' values: take it from `ckpt.stored` (--stored)"
            )
        return KeyError(LazyText(partial(missing, str(name), self.values.names)))

    def decoded(self) -> "Model":
        """A model to read: the values in the place of the stored tensors."""
        nodes = self.values.nodes()
        return self if nodes is self.stored else replace(self, stored=nodes, as_stored=True)

    def with_tensors(self, stored: dict[str, Node]) -> "Model":
        """The same model with other tensors, which must draw on the same files."""
        return replace(self, stored=stored)

    def for_user(self) -> "Model":
        """The same model, about to get an edit for which ckptio takes the user's word."""
        return self if self.unedited else self._alike(unedited=self.stored)

    def _alike(self, **changes: Any) -> "Model":
        """For changes on which the weights do not depend, so that they need not be found again."""
        changed = replace(self, **changes)
        vars(changed)["weights"] = self.weights
        return changed

    def with_notes(self, *notes: Note) -> "Model":
        return replace(self, notes=(*self.notes, *notes))

    def with_metadata(self, values: dict[str, Any]) -> "Model":
        """Other metadata. Keys keep their stored types, such as GGUF's uint32."""
        return self._alike(metadata=Metadata(values, self.metadata.format, self.metadata.types))

    def with_config(self, config: Config) -> "Model":
        """Another config for the whole model. It may pair codes with scales anew."""
        whole = replace(self.components[""], config=config)
        return replace(self, components={**self.components, "": whole}).with_scales_found()

    def with_configs_edited(self, edit: Callable[[Json], Json]) -> "Model":
        edited = {name: replace(c, config=c.config.edited(edit)) for name, c in self.components.items()}
        return replace(self, components=edited)

    def with_scales_found(self) -> "Model":
        """The same model, which now also knows the scales among its present tensors."""
        read = partial(read_whole, self.limits)
        found = []
        for _, each, nodes in self.parts():
            metadata = each.stored.contents.metadata if self.is_pipeline and each.stored else self.metadata
            found.append(Scales(nodes, _AroundComponent(each, self.files, metadata), read))
        return replace(self, scales=(*found, *self.scales))

    def drawing_on(self, *others: "Model") -> "Model":
        """The same model, answering for the files and the notes of `others` that went into it."""
        inputs = {id(each): each for model in (self, *others) for each in model.inputs}
        return replace(
            self,
            stores=list(dict.fromkeys(store for model in (self, *others) for store in model.stores)),
            other_inputs=tuple(each for each in inputs.values() if each is not self.source),
            notes=tuple(dict.fromkeys(note for model in (self, *others) for note in model.notes)),
        )

    def prepared(self) -> Mapping[str, Node]:
        return prepare(self.stored, self.limits)

    def stream(
        self, memory: int, size: int, align: int, *, is_sample: bool = False
    ) -> "Generator[Filled, None, None]":
        from ckptio._stream.pipeline import stream

        with closing(stream(self.prepared(), memory, size, align=align, is_sample=is_sample)) as filled:
            for each in filled:
                for store in self.stores:
                    store.check_open()
                yield each

    def digests(self) -> dict[str, str]:
        """A hash of each tensor's bytes, from one pass."""
        import xxhash

        from ckptio._stream.pipeline import pieces_of

        running = {name: xxhash.xxh3_128() for name in self.stored}
        for name, data in pieces_of(self.prepared(), 64 * MIB):
            running[name].update(data)
        return {name: each.hexdigest() for name, each in running.items()}
