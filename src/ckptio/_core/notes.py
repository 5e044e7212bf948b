"""Notes: what ckptio has to say of a model or a conversion, each with a stable code.

docs/notes.md has a row for each code, and a test keeps the two tables alike.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ckptio._core.errors import PlanError

Level = Literal["info", "warning", "doubt"]
_MOST_SPELLED = 5


class Code(NamedTuple):
    level: Level
    remedy: str = ""
    guards_output: bool = False
    """Whether the doubt protects an existing output, and so is allowed only by name and for a whole run."""


CODES = {
    "adapter-file-unknown": Code("doubt", "move them out of its folder, if the model does not need them"),
    "all-zero": Code("doubt", "leave it as it is with --keep"),
    "ambiguous-source": Code("doubt", "name the file that you mean"),
    "cast-overflow": Code("doubt", "leave it as it is with --keep"),
    "cast-rounds-float32": Code("doubt", "spare them with --keep"),
    "codes-without-scales": Code("doubt", "keep those too, or --dequantize"),
    "codes-without-scheme": Code("doubt", "keep the config's quantization_config, or dequantize first"),
    "config-mismatch": Code("doubt", "use the config that belongs to these weights"),
    "config-not-written": Code("doubt", "end it with '/'"),
    "empty-parameters": Code("doubt", "convert the run's global_step folder instead"),
    "exported-names": Code("doubt", "convert the model that it was exported from, or write one file"),
    "factors-averaged": Code("doubt", "merge each adapter into its model first"),
    "glob-unmatched": Code("doubt", "correct the glob"),
    "head-incomplete": Code("doubt", "save them with the adapter, by naming them in modules_to_save"),
    "missing-file": Code("doubt", "put them on the server, or leave them out with --exclude-files"),
    "no-architecture": Code("doubt", "llama.cpp's own converter may support it"),
    "no-weights": Code("doubt", "add its weights, or leave it out with --skip"),
    "non-finite": Code(
        "doubt", "check the adapter, the weights of the average, the expression or the recipe"
    ),
    "nothing-quantized": Code("doubt", "choose a scheme that fits its shapes"),
    "partial-source": Code("doubt", "name the folder or the index of the whole model"),
    "pipeline-incomplete": Code("doubt", "keep those too, or take one component with --subtree"),
    "ranks-differ": Code("doubt", "save the model again with a record of how it is split"),
    "recipe-leaves-out": Code("doubt", "run this model with another library"),
    "scales-without-codes": Code(
        "doubt", "edit the weight in the checkpoint itself, and not in its `stored`"
    ),
    "scheme-not-loadable": Code("doubt", "leave it dense"),
    "subtree-unsure": Code("doubt", "name the model with --subtree PREFIX"),
    "tokenizer-missing": Code("doubt", "save the run's tokenizer beside the adapter"),
    "uncoded": Code("doubt"),
    "unindexed-shard": Code("doubt", "list them in the index"),
    "unlike-models": Code("doubt", "average only models that have the same base"),
    "unreadable-file": Code("doubt", "mend or delete them"),
    "untranslated": Code("doubt", "translate the weights with a recipe of your own"),
    "variant-misnamed": Code("doubt", "rename them, or cast to the variant's type"),
    "weights-left-out": Code("doubt", "convert them too"),
    "wrapper-prefix": Code("doubt", "strip it with --subtree auto"),
    "other-source": Code("doubt", "give each source a destination of its own", guards_output=True),
    "source-broken-config": Code("doubt", "save it again", guards_output=True),
    "source-unreadable": Code("doubt", "mend the link or the permissions", guards_output=True),
    "upload-in-progress": Code("doubt", "wait for the rest", guards_output=True),
    **dict.fromkeys(
        ("source-lost-config", "source-lost-module", "source-lost-tokenizer", "source-lost-weights"),
        Code("doubt", "put back what is missing", guards_output=True),
    ),
    **dict.fromkeys(
        """adapter-unsharded adapter-unties average-keeps-first cast-keeps-float32 cast-keeps-quantized
        config-left-out config-unreadable crcs-unchecked experts-not-quantized extension-differs
        keep-unmatched metadata-left-out old-files-kept passed-over pickles-carried pipeline-flattened
        plain-container quantize-spares secrets-carried secrets-found shard-size-ignored skipped-tensors
        stale-index still-on-meta subtree-chosen ties-dropped ties-kept tiny-memory unknown-key
        variant-damaged weights-beside""".split(),  # noqa: SIM905
        Code("warning"),
    ),
    **dict.fromkeys(("adapter-merged", "extra-tensors", "optional-weights-missing"), Code("info")),
    "made-dense": Code("warning", "to quantise it again, give --quantize (quantize=)"),
    **dict.fromkeys(("left-out", "left-out-other-job", "left-out-unreadable"), Code("info")),
}


@dataclass(frozen=True)
class Note:
    """One thing to know of a model or a conversion. Programs test its code, and people read `str(note)`.

    Args:
        code: A stable name for its kind, such as "cast-overflow".
        level: "info", "warning", or "doubt", which stops a conversion unless its code is allowed.
        subjects: The tensors or files that it is about.
        text: What is the matter.
        remedy: What to do about it, if anything.

    >>> (note,) = ckptio.plan("model", "out.safetensors", max_shard_size="1kB").notes
    >>> note.code, note.level, note.remedy
    ('shard-size-ignored', 'warning', "end it with '/'")
    """

    code: str
    level: Level
    subjects: tuple[str, ...]
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.text}: {self.remedy}" if self.remedy else self.text


class DoubtError(PlanError):
    """The result may be wrong, so nothing that loads was written. `notes` has the doubts.

    >>> wrapped = ckptio.open("model").rename(lambda name: f"module.{name}")
    >>> ckptio.convert(wrapped, "out")
    Traceback (most recent call last):
    DoubtError: every name starts with 'module.', ... --allow wrapper-prefix
    """

    notes: Sequence[Note] = ()


def noted(code: str, text: str, subjects: Iterable[str] = (), remedy: str | None = None) -> Note:
    """A note with its code's level, and by default its code's remedy."""
    level, usual, _ = CODES[code]
    return Note(code, level, tuple(subjects), text, usual if remedy is None else remedy)


def doubt_error(doubts: Sequence[Note]) -> DoubtError:
    spelled = [str(doubt) for doubt in doubts[:_MOST_SPELLED]]
    spelled += [f"and {len(doubts) - _MOST_SPELLED:,} more"] if len(doubts) > _MOST_SPELLED else []
    flags = " ".join(f"--allow {code}" for code in codes_of(doubts))
    error = DoubtError(f"{'; '.join(spelled)}. To go on regardless, give allow= in Python, or {flags}")
    error.notes = list(doubts)
    return error


def in_order(notes: Iterable[Note]) -> list[Note]:
    """Each note once, with the doubts last."""
    return sorted(dict.fromkeys(notes), key=lambda note: note.level == "doubt")


def codes_of(notes: Iterable[Note]) -> list[str]:
    return list(dict.fromkeys(note.code for note in notes))


def doubts_of(notes: Iterable[Note]) -> list[str]:
    return [str(note) for note in notes if note.level == "doubt"]


def views_of(notes: Sequence[Note]) -> dict[str, Any]:
    """The attributes that plans and reports derive from their notes."""
    warned = [str(note) for note in notes if note.level != "info"]
    left_out = {path: n.text for n in notes if n.code.startswith("left-out") for path in n.subjects}
    return {"codes": codes_of(notes), "warnings": warned, "doubts": doubts_of(notes), "left_out": left_out}


def warn_of(notes: Iterable[Note]) -> None:
    """Raise a Python warning for each note above the level "info". Each has the note as its `note`."""
    for note in notes:
        if note.level != "info":
            vars(warning := UserWarning(str(note)))["note"] = note
            warnings.warn(warning, stacklevel=3)
