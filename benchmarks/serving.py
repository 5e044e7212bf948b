"""Loading an 800 MB transformers model from a store, against downloading it first."""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers

import ckptio
from benchmarks import models
from benchmarks.harness import Row, Usage, main, race, touch_free_memory
from benchmarks.servers import minio, shaped
from tests.support.servers import S3, Bucket

_SIZES = {"vocab_size": 32_000, "hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4}
_MODELS = {
    "a dense model": {"model_type": "llama", "num_hidden_layers": 22, "intermediate_size": 4096},
    "a mixture of experts": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 6,
        "num_experts": 32,
        "moe_intermediate_size": 544,
    },
}
_TINY = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1}
_TARGET, _MOST_EXTRA_BYTES = 1.3, 320e6


def _downloaded(bucket: Bucket, key: str) -> torch.nn.Module:
    def download(name: str) -> None:
        client.download_file(bucket.name, name, f"{folder}/{Path(name).name}")

    client = bucket.s3.client
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4) as pool:
        list(pool.map(download, bucket.keys(f"{key}/")))
        return transformers.AutoModelForCausalLM.from_pretrained(folder)


_LOADERS = {
    "ckptio": lambda bucket, key: ckptio.from_pretrained(bucket.url(key), storage_options=bucket.s3.options),
    "boto3, then transformers": _downloaded,
}


def _memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def load_once(contender: str, endpoint: str, bucket: str, key: str) -> None:
    """For a process of its own. The seconds and the peak are those after transformers has been imported."""
    transformers.logging.disable_progress_bar()
    _ = transformers.LlamaForCausalLM, transformers.Qwen3MoeForCausalLM, transformers.AutoModelForCausalLM
    before, start, cpu = _memory("VmRSS"), time.perf_counter(), time.process_time()
    model = _LOADERS[contender](Bucket(S3(endpoint), bucket), key)
    for parameter in model.parameters():  # a mapped file is read only when it is touched
        parameter.detach().view(-1)[::2048].sum()
    usage = time.perf_counter() - start, time.process_time() - cpu, _memory("VmHWM") - before
    print(json.dumps([usage, models.digest(model.state_dict())], default=str))


def _race(job: str, bucket: Bucket, key: str, nbytes: int, rounds: int) -> list[Row]:
    digests = {}

    def turn(contender: str) -> Usage:
        program = "import sys, benchmarks.serving as s; s.load_once(*sys.argv[1:])"
        command = [sys.executable, "-c", program, contender, bucket.s3.endpoint, bucket.name, key]
        usage, digests[contender] = json.loads(subprocess.check_output(command))
        return Usage(*usage)

    ours, theirs = race(
        job,
        {name: partial(turn, name) for name in _LOADERS},
        lambda name, _: digests[name],
        rounds=rounds,
        before=partial(touch_free_memory, 3 * nbytes),
    )
    extra = (ours.peak or 0) - nbytes
    ours.note = f"the model plus {extra / 1e6:.0f} MB" + ", over the target" * (extra > _MOST_EXTRA_BYTES)
    theirs.target = _TARGET
    return [ours, theirs]


def _saved(settings: dict[str, object], folder: Path) -> int:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return sum(parameter.nbytes for parameter in model.parameters())


def run(data: Path, tiny: bool) -> list[Row]:
    rows = []
    with minio(data) as server, shaped(server) as far:
        bucket = server.new_bucket()
        for what, settings in _MODELS.items():
            with tempfile.TemporaryDirectory(dir=data) as folder:
                nbytes = _saved(_SIZES | settings | (_TINY if tiny else {}), Path(folder))
                bucket.upload(Path(folder), key := str(settings["model_type"]))
            job = f"Load {what} of {nbytes / 1e6:.0f} MB from S3, 30 ms away"
            rows += _race(job, Bucket(far, bucket.name), key, nbytes, 1 if tiny else 3)
    return rows


if __name__ == "__main__":
    main(run)
