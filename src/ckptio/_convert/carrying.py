"""Step 1 for a folder with no weights, such as a tokenizer's: a plan that only carries files over."""

from ckptio._convert import safety
from ckptio._convert.companions import folder_files
from ckptio._convert.planner import Planned
from ckptio._convert.target import target_of
from ckptio._core.notes import in_order
from ckptio._core.options import MODES, STORED, Options
from ckptio._records.ledger import Ledger
from ckptio._records.spec import Spec
from ckptio._repo.companions import Wanted
from ckptio._storage.urls import locate


def plan_carrying(source: str, dest: str, options: Options, spared: tuple[str, ...]) -> Planned:
    folder, target = locate(source, options.source_options, options.limits), target_of(dest, options)
    out = target.location
    extras, notes, read = folder_files(folder, Wanted.by(options, out, target.format))
    spec = Spec(folder.url, out.url, out.url, (), (), tuple(extras), tuple(in_order(notes)), spared=spared)
    safety.protect_from_plan(read, spec, out)
    return Planned(spec, Ledger(out), options.only((*STORED, *MODES, "limits")))
