"""Finding an adapter's tensors and settings, as PEFT, diffusers and verl save them."""

from collections.abc import Mapping
from typing import NamedTuple

from ckptio._core.errors import PlanError, error_prefix, quote_list
from ckptio._core.json import parse_object
from ckptio._core.nodes import Node
from ckptio._edits.adapter.config import LoraConfig, settings_of
from ckptio._edits.adapter.roles import Trained, has_factors, sorted_by_role
from ckptio._formats import registry
from ckptio._formats.base import RankFormat
from ckptio._repo.config import Json, json_if_present
from ckptio._repo.filenames import ADAPTER_CONFIG, ADAPTER_STEM
from ckptio._repo.folder_map import weights_in
from ckptio._repo.model import Model
from ckptio._repo.opening import open_model
from ckptio._storage.store import Location

RANKS_SETTINGS = "lora_train_meta.json"
_DIFFUSERS_KEY = "lora_adapter_metadata"
_COMPONENTS = ("transformer", "unet", "text_encoder", "text_encoder_2", "text_encoder_3")


class Adapter(NamedTuple):
    settings: LoraConfig
    trained: Trained


def adapter_files(model: Model) -> list[str]:
    """The names of an adapter's weights that lie beside this model, the likeliest first."""
    stored = model.components[""].stored
    names = weights_in(stored.listing.files if stored and stored.listing else (), None)
    return [name for name, parsed in names.items() if parsed.stem == ADAPTER_STEM]


def open_adapter(location: Location) -> Model:
    """Open the adapter, though its folder may hold a base model too."""
    model = open_model(location)
    stored, own = model.components[""].stored, adapter_files(model)
    return open_model(location / own[0]) if stored and own and not stored.is_adapter else model


def folder_beside_ranks(model: Model) -> str | None:
    """Where the trainer that saved these ranks puts a LoRA of theirs."""
    format = registry.named(model.format or registry.DEFAULT)
    return format.adapter if isinstance(format, RankFormat) else None


def config_beside_ranks(model: Model) -> Json | None:
    """The settings of a LoRA that is in these ranks. The copy that was saved for PEFT has them all."""
    stored = model.components[""].stored
    if stored is None or (folder := folder_beside_ranks(model)) is None:
        return None
    step = stored.files[-1].location.parent
    if config := json_if_present(step / folder / ADAPTER_CONFIG):
        return config
    brief = json_if_present(step / RANKS_SETTINGS)
    return brief and {"peft_type": "LORA"} | brief


def _under(component: str, tensors: Mapping[str, Node]) -> Trained:
    start = component and f"{component}."
    return sorted_by_role({n.removeprefix(start): node for n, node in tensors.items() if n.startswith(start)})


def _of_diffusers(model: Model) -> dict[str, Adapter]:
    """The component comes before each name, and before each key of the settings in the file's metadata."""
    tops, configs = {name.partition(".")[0] for name in model.stored}, dict[str, Json]()
    if isinstance(text := model.metadata.values.get(_DIFFUSERS_KEY), str):
        with error_prefix(_DIFFUSERS_KEY):
            for path, value in parse_object(text, model.limits).items():
                component, _, key = path.rpartition(".")
                configs.setdefault(component, {"peft_type": "LORA"})[key] = value
        if "" in configs:
            return {"": Adapter(settings_of(configs[""]), _under("", model.stored))}
    if not tops <= {*configs, *_COMPONENTS} or not has_factors(model.stored) or model.config.readable:
        return {}
    found = {}
    for component in sorted(tops):
        trained = _under(component, model.stored)
        # Where a file has no settings, diffusers takes each rank for the alpha too.
        ranks = {
            m: a.shape[0] for m, parts in trained.parts.items() if (a := parts.get("lora_A")) and a.shape
        }
        ranks = {f"^{module}": rank for module, rank in ranks.items()}
        plain = {"peft_type": "LORA", "rank_pattern": ranks, "alpha_pattern": ranks}
        found[component] = Adapter(settings_of(configs.get(component, plain)), trained)
    return found


def adapters_in(model: Model) -> dict[str, Adapter]:
    """The adapter for each component of a pipeline, or under "" the one for a whole model."""
    if model.skipped or not model.stored:
        raise PlanError(f"it has no tensors, or some that cannot be read: {quote_list(list(model.skipped))}")
    config = model.config.value
    if "peft_type" not in (config or ()):
        if found := _of_diffusers(model):
            return found
        config = config_beside_ranks(model)
    return {"": Adapter(settings_of(config), sorted_by_role(model.stored))}
