"""How far each scheme moves a real model's logits, quantised from S3 to S3 and loaded in transformers."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckptio
from benchmarks.servers import minio

_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
_TEXT, _TOKENS = Path(__file__).parents[1] / "LICENSE", 512


def _logits(folder: Path) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(folder)(" ".join(_TEXT.read_text().split()), return_tensors="pt")
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder)(tokens.input_ids[:, :_TOKENS]).logits[0].float()


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary, minio(folder := Path(temporary)) as s3:
        bucket = s3.new_bucket()
        ckptio.convert(_MODEL, bucket.url("dense"), dest_options=s3.options)
        expected = _logits(bucket.download("dense", folder / "dense"))
        print("| Scheme | Layers quantised | MB | Cosine of logits | KL divergence | Same top token |")
        print("|---" * 6 + "|")
        for scheme in ("fp8", "fp8-block", "int8", "int4"):
            options = {"source_options": s3.options, "dest_options": s3.options}
            ckptio.convert(bucket.url("dense"), bucket.url(scheme), quantize=scheme, strict=False, **options)
            actual = _logits(bucket.download(scheme, folder / scheme))
            stored = ckptio.open(folder / scheme).stored
            cosine = torch.cosine_similarity(actual, expected).mean()
            divergence = (
                (expected.softmax(1) * (expected.log_softmax(1) - actual.log_softmax(1))).sum(1).mean()
            )
            same = (actual.argmax(1) == expected.argmax(1)).float().mean()
            sizes = f"{sum('scale' in name for name in stored)} | {stored.nbytes / 1e6:.0f}"
            print(f"| `{scheme}` | {sizes} | {cosine:.4f} | {divergence:.4f} | {same:.1%} |")


if __name__ == "__main__":
    main()
