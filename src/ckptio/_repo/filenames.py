"""What the names of the files in a model's folder mean."""

import math
import re
from collections.abc import Collection, Iterable
from enum import Enum
from functools import cache
from typing import NamedTuple

from ckptio._formats import registry
from ckptio._formats.base import Format, RankFormat
from ckptio._formats.diagnose import UNREAD_EXTENSIONS, UNREAD_WEIGHTS
from ckptio._formats.foreign import ForeignFormat, ForeignName
from ckptio._repo.steps import COUNTER

ADAPTER_STEM, DIFFUSERS_STEM = "adapter_model", "diffusion_pytorch_model"
DIFFUSERS_LORA_STEM = "pytorch_lora_weights"
TRANSFORMERS_STEMS = ("model", "pytorch_model")
_USUAL_STEMS = (*TRANSFORMERS_STEMS, DIFFUSERS_STEM, ADAPTER_STEM)
TRANSFORMERS_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
GLOBBED = (".safetensors", ".bin")
"""A loader that globs looks for the second only where it finds none of the first."""
NATIVE_STEM = "consolidated"
"""Mistral's and Meta's. It tells loaders that the tensors do not have transformers' names."""
VARIANT_DTYPES = {".fp16": "float16", ".bf16": "bfloat16", ".fp32": "float32"}
CONFIG, ADAPTER_CONFIG, NATIVE_CONFIG = "config.json", "adapter_config.json", "params.json"
FOLDER_INDEXES = PIPELINE_INDEX, MODULES = "model_index.json", "modules.json"
"""They name the folders of a diffusers pipeline, and of a sentence-transformers model."""
ENTRY_NAMES = (CONFIG, PIPELINE_INDEX, ADAPTER_CONFIG, NATIVE_CONFIG, MODULES)
"""A loader starts from one of these."""
VOCABULARY_NAMES = frozenset(
    """tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json vocab.txt
    merges.txt tokenizer.model spiece.model sentencepiece.bpe.model""".split()  # noqa: SIM905
)
CHAT_TEMPLATE = "chat_template.jinja"
LOADED_NAMES = VOCABULARY_NAMES | {
    *(CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX, CHAT_TEMPLATE),
    *(f"{kind}_config.json" for kind in ("generation", "preprocessor", "processor", "scheduler")),
}
"""The files beside the weights that loaders look for."""
SIDE_WEIGHTS = ("non_lora_trainables.bin", "trainable_params.bin", "value_head.safetensors", "value_head.bin")
"""What LLaVA, LongLoRA and LlamaFactory save beside an adapter. These are found even with no listing."""
OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")
"""What the Trainer and Accelerate save beside a model. These are found even with no listing."""
SCALES_SUFFIX = "_map.pt"
"""Ends the name of a file of scales that is looked for where a folder cannot be listed."""
STATE_FOLDER, SWITCH_SUFFIX = ".ckptio", ".switch.json"
# Megatron keeps a run's arguments in this file, inside its distributed checkpoint.
RUN_ARGUMENTS = "common.pt"

# Most of a repo's files end so, and ruling them out here spares the import of every format.
_NEVER_WEIGHTS = (".json", ".txt", ".md", ".model", ".py")

_INDEX = re.compile(
    r"(?P<base>.+?)(?P<extension>\.[a-z]+5?)(?P<old>\.\w+)?\.index(?P<new>\.[\w-]+)?\.json", re.I
)
_SHARD = re.compile(r"-\d{5,6}-of-\d{5,6}")
_LEFTOVER = re.compile(
    r"training_args\.bin|trainer_state\.json|(optimizer|scheduler|scaler|sampler|rng_state|random_states)(_\d+)?"
    r"\.(pt|pth|bin|pkl|safetensors)|.*_optim_states\.pt|events\.out\.tfevents.*|zero_to_fp32\.py|latest"
    r"|zero_to_torch\.py|(optim|extra_state)_world_size_\d+_rank_\d+\.pt|dl_state_dict(_\d+)?\.bin"
)
_KNOWN_VARIANT = re.compile(
    r"(\.((non?[_-]?)?ema|(fp|bf|int|nf|float|q)\d\w*|\d+-?bit|half|quantized))+", re.I
)
_TYPE_IN_VARIANT = re.compile(r"\.((fp|bf|b?float)\d\w*|half)\b", re.I)
_RANK_WORD = r"(?:rank|(?<![a-z])(?:tp|pp|mp|ep|part|shard|layers?|blocks?|consolidated))"
_RANK_NAME = re.compile(rf"{_RANK_WORD}(?![a-z])", re.I)
_NUMBER = re.compile(rf"({_RANK_WORD}[._-]?)?(\d+)", re.I)
_TOKENIZER_FILE = re.compile(
    r"(^|/)(chat_template\.j(son|inja)|additional_chat_templates/.+\.jinja|tekken\.json|tokenizer\.model\.v\w+"
    r"|[^/]*\.(tiktoken|spm)|\w*processor_config\.json)$"
)
_WEIGHTLESS = re.compile(r"tokenizer|scheduler|feature_?extractor|processor|guid|watermark", re.I)
_STEP_FOLDER = re.compile(r"checkpoint-\d+|global_step\d+")
_OPTIMIZER_FOLDER = re.compile(r"(optim(i[sz]er)?s?(_states?|_state_dict)?|opt_state)([_-]?\d+)?")
_UNFINISHED_FOLDER = re.compile(r".*\.\w+-checkpoint-tmp(-\d+)?")
_LOG_FOLDERS = ("runs", "wandb", "lightning_logs", "__pycache__")


class Role(Enum):
    """What a file or a folder is to the model beside it. The value is the reason to leave it out."""

    COPY = "other weights, or another copy of them"
    RIVAL = "another version or rank of the model"
    """It has the same tensors under a name that does not say how it differs."""
    PART = "a part of the model"
    UNINDEXED = "a shard that no index names"
    """It has tensors that the model lacks, so it is not left from an earlier save."""
    STRAY = "stray weights, which a loader could mix into the model"
    """It has some of the model's tensors."""
    SIDE = "weights of another model"
    """The model may need them, so they are carried over."""
    VARIANT = "a variant, which this cast or edit leaves behind"
    DAMAGED = "a variant that is damaged or incomplete"
    UNSELECTED = "none of its tensors was selected"
    LEFTOVER = "left over from training"
    OTHER_JOB = "converted by another job"
    UNREADABLE = "a broken link, or no permission to read it"
    MISSING = "named by a config, and not there"
    SECRET = "may hold a secret"
    KEY = "has a key or a token in it"
    HIDDEN = "hidden, and may hold a tool's login"
    EXCLUDED = "excluded by name"
    ODD = "not a plain file name"
    OUTDATED = "no longer true of the weights"
    RECORD = "the other framework's record of the weights"
    TAKEN = "named as the output's own weights"


class WeightName(NamedTuple):
    """`model.fp16-00001-of-00002.safetensors` has the stem "model" and the variant ".fp16"."""

    stem: str
    variant: str
    extension: str
    role: str
    """One of index, whole and shard."""

    @property
    def family(self) -> tuple[str, str, str]:
        return self.stem, self.variant, self.extension

    @property
    def format(self) -> Format:
        """The format that declares the extension. Only a file's content decides how it is read."""
        format = registry.by_extension(self.extension)
        assert format is not None
        return format

    @property
    def is_foreign(self) -> bool:
        return isinstance(self.format, ForeignFormat)

    @property
    def is_conventional(self) -> bool:
        is_usual = self.stem in _USUAL_STEMS and not self.is_foreign
        return is_usual and any(name.endswith(self.extension) for name in self.format.usual_names)

    @property
    def may_be_data(self) -> bool:
        is_doubtful = self.extension in self.format.data_extensions
        return is_doubtful and not self.is_conventional and self.role == "whole"

    @property
    def is_known_variant(self) -> bool:
        """Whether the name says that this is a whole model, as `.fp16` does and `.layers.0` does not."""
        return self.is_conventional and (not self.variant or bool(_KNOWN_VARIANT.fullmatch(self.variant)))

    def precedence(self) -> tuple[object, ...]:
        format = self.format
        rank: tuple[float, ...] = (math.inf,)
        if format.precedence is not None:
            rank = format.precedence, format.extensions.index(self.extension)
        return self.stem == ADAPTER_STEM, self.variant, rank, self.role != "index", self.stem


def _format_of(name: str) -> Format | None:
    """The format that declares this name's extension."""
    _, dot, ending = name.lower().rpartition(".")
    return registry.by_extension(dot + ending) if dot and dot + ending not in _NEVER_WEIGHTS else None


def parse(name: str) -> WeightName | None:
    """None if the name is not that of weights or of their index."""
    variant = ""
    if match := _INDEX.fullmatch(name):
        base, extension, role = match["base"], match["extension"], "index"
        variant = match["old"] or match["new"] or ""
    else:
        base, dot, extension = name.rpartition(".")
        base, shards = _SHARD.subn("", base)
        extension, role = dot + extension, "shard" if shards else "whole"
    format = _format_of(extension) if base and not name.startswith(".") else None
    if format is None or format.is_export:
        return None
    stem, dot, rest = base.partition(".")
    if stem in _USUAL_STEMS and not variant:
        base, variant = stem, dot + rest
    return WeightName(base, variant, extension.lower(), role)


def is_weights(path: str) -> bool:
    return parse(path.rpartition("/")[2]) is not None


def is_split(name: str) -> bool:
    """Whether a set of such files has no index, and is known by its names alone."""
    format = _format_of(name)
    return format is not None and format.splits_without_index


def is_export(name: str) -> bool:
    """Whether this is a program made from a model. `parse` does not take those for weights."""
    format = _format_of(name)
    return format is not None and format.is_export and not name.startswith(".")


def has_usual_stem(name: str) -> bool:
    """A test that every conventional name passes, and that needs no format."""
    return name.startswith(_USUAL_STEMS)


@cache
def _folder_patterns() -> list[re.Pattern[str]]:
    own = (format for format in registry.every() if not isinstance(format, ForeignFormat))
    return [re.compile(format.folder_pattern) for format in own if format.folder_pattern]


def marks_folder(name: str) -> bool:
    """Whether this file shows that its folder is one checkpoint."""
    return any(pattern.fullmatch(name) for pattern in _folder_patterns())


def format_of_rank(name: str) -> RankFormat | None:
    """The format in which this file is one rank's share of a model or of its optimizer."""
    return next((each for each in registry.of_ranks() if re.fullmatch(each.rank_pattern, name)), None)


def output_name(name: str, parsed: WeightName) -> str | None:
    """The folder that a bulk run makes of a checkpoint that stands alone. None if it may be data."""
    pattern = parsed.format.checkpoint_pattern
    if pattern and (match := re.fullmatch(pattern, name, re.IGNORECASE)):
        return match[1]
    return None if parsed.may_be_data else parsed.stem + parsed.variant


def is_config(name: str) -> bool:
    return name in (CONFIG, NATIVE_CONFIG, PIPELINE_INDEX, MODULES) or name.endswith("_config.json")


def is_tokenizer_file(path: str) -> bool:
    """Whether loaders take this file for part of a model's tokenizer, chat template or processor."""
    name = path.rpartition("/")[2]
    return name in VOCABULARY_NAMES or _TOKENIZER_FILE.search(path) is not None


def is_companion(name: str) -> bool:
    """Whether a conversion carries this file over whatever it holds."""
    return not (name.startswith(".") or is_leftover(name) or parse(name) or is_foreign_weights(name))


def is_globbed(name: str, extension: str) -> bool:
    """Whether a loader that globs, as vLLM does, takes this file where the model's end in `extension`."""
    return name.lower().endswith((extension, *registry.named(registry.DEFAULT).extensions))


def variant_after_cast(variant: str, dtype: str) -> str:
    """`.bf16` for `.fp16`, after a cast to bfloat16. A variant that names no type, such as `.ema`, stays."""
    new = next((name for name, each in VARIANT_DTYPES.items() if each == dtype), f".{dtype}")
    is_same = f".{dtype}" in variant.replace(".half", ".float16")
    return variant if is_same else _TYPE_IN_VARIANT.sub(new, variant)


def set_name(shard: str) -> str:
    """`x.gguf` for `x-00001-of-00002.gguf`."""
    return _SHARD.sub("", shard)


def other_ranks(path: str) -> list[str]:
    """If the name has a word for a rank or a part, those that differ by one in a number that is no step's."""
    if not _RANK_NAME.search(path):
        return []
    # "ep" counts epochs, unless other kinds of parallelism show that it counts experts.
    is_parallel = re.search(r"(?<![a-z])[tpm]p(?![a-z])", path, re.I)
    steps = {each.start(1) for each in COUNTER.finditer(path)}
    ranks = (
        each for each in _NUMBER.finditer(path) if each.start(2) not in steps or (each[1] and is_parallel)
    )
    return [
        path[: match.start(2)] + str(number).zfill(len(match[2])) + path[match.end(2) :]
        for match in ranks
        if len(match[2]) < 7
        # Some sets start at 1.
        for number in {0: [1], 1: [0, 2]}.get(int(match[2]), [int(match[2]) - 1])
    ]


def is_leftover(name: str) -> bool:
    """Whether training left this file, which a model does not need."""
    return _LEFTOVER.fullmatch(name) is not None


def is_step_folder(name: str) -> bool:
    """Whether a trainer saved the weights of one step in this folder."""
    return _STEP_FOLDER.fullmatch(name) is not None


def is_optimizer_folder(name: str) -> bool:
    return _OPTIMIZER_FOLDER.fullmatch(name) is not None


def is_unfinished_folder(name: str) -> bool:
    """Whether a trainer is still saving a step here, or died while it did. It renames a finished one."""
    return _UNFINISHED_FOLDER.fullmatch(name) is not None


def is_leftover_folder(name: str) -> bool:
    tests = is_step_folder, is_optimizer_folder, is_unfinished_folder
    return name in _LOG_FOLDERS or any(test(name) for test in tests)


def foreign_name(name: str) -> ForeignName | None:
    """The checkpoint of another framework that this file is, or holds some of."""
    if (parsed := parse(name)) and isinstance(format := parsed.format, ForeignFormat):
        entry = index_name(*parsed.family) if parsed.role == "shard" else name
        return ForeignName(format, entry, parsed.stem + parsed.variant)
    formats = () if parsed or name.startswith(".") else registry.of_other_frameworks()
    return next(filter(None, (format.checkpoint_of(name) for format in formats)), None)


def format_marked_by(name: str) -> ForeignFormat | None:
    """The other framework that has such a file at the top of a checkpoint's folder."""
    formats = (each for each in registry.of_other_frameworks() if each.folder_pattern)
    return next((each for each in formats if re.fullmatch(each.folder_pattern or "", name)), None)


def is_marked_step(names: Collection[str]) -> bool:
    """Whether another framework's trainer made the folder with these files for one step."""
    marks = (each.step_mark for each in registry.of_other_frameworks())
    return any(mark in names for mark in marks) and not any(map(format_marked_by, names))


def usual_foreign_names() -> list[str]:
    """What transformers and diffusers call other frameworks' weights, in order of precedence."""
    files = [name for format in registry.of_other_frameworks() for name in format.usual_names]
    return [name for file in files for name in (file, f"{file}.index.json")]


def is_foreign_weights(name: str) -> bool:
    """Whether this file has weights for another framework."""
    # Alone, a name such as `class.weights.json` may as well be a table's.
    may_be_weights = not name.endswith(_NEVER_WEIGHTS) or _INDEX.fullmatch(name)
    return bool(UNREAD_WEIGHTS.fullmatch(name) or (may_be_weights and foreign_name(name)))


def is_foreign_model(name: str) -> bool:
    """Whether this is a whole model even where it is no bulk job: an export, or another framework's."""
    foreign = foreign_name(name) if is_foreign_weights(name) else None
    is_entry = foreign is not None and foreign.entry == name and not foreign.format.has_part(name)
    return is_entry or name.lower().endswith(UNREAD_EXTENSIONS) or is_export(name)


def needs_no_weights(component: str, class_name: str) -> bool:
    """Whether a pipeline's component is of a kind that has only a config."""
    return _WEIGHTLESS.search(f"{component} {class_name}") is not None


def weights_among(names: Iterable[str]) -> dict[str, WeightName]:
    """Other frameworks' weights are not among them."""
    found = ((name, parse(name)) for name in names if not is_leftover(name))
    return {name: parsed for name, parsed in found if parsed and not parsed.is_foreign}


def conventional_names() -> list[str]:
    """What to try where a folder cannot be listed."""
    files = [name for format in registry.WRITTEN for name in registry.named(format).usual_names]
    return [name for file in files for name in (f"{file}.index.json", file)]


def rarer_names() -> list[str]:
    """What to try there when none of those is found."""
    native = NATIVE_STEM + registry.named(registry.DEFAULT).extensions[0]
    return [native, f"{native}.index.json", *usual_foreign_names()]


def shard_names(stem: str, variant: str, extension: str, count: int) -> list[str]:
    numbers = [f"-{number:05d}-of-{count:05d}" for number in range(1, count + 1)] if count > 1 else [""]
    return [f"{stem}{variant}{number}{extension}" for number in numbers]


def index_name(stem: str, variant: str, extension: str) -> str:
    return f"{stem}{extension}.index{variant}.json"
