"""The jobs that a bulk run finds under a prefix, without running them."""

from dataclasses import replace

from ckptio._bulk.choice import Choice
from ckptio._bulk.mirror import find_jobs
from ckptio._core.options import Options


def find(source, dest, storage=None, choice=None):
    """What was found, with each job as a pair of its source and its destination."""
    options = Options(source_options=storage, dest_options=storage)
    found = find_jobs(str(source), str(dest), options, choice or Choice())
    return replace(
        found.result, jobs=[job.given for job in found.jobs], notes=list(map(str, found.result.notes))
    )
