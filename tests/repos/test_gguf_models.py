"""GGUF outputs that llama.cpp runs."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest

import ckptio

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WIDTH, Q8 = 64, gguf.GGMLQuantizationType.Q8_0


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def llama(tmp_path):
    writer, random = gguf.GGUFWriter(tmp_path / "q8.gguf", "llama"), np.random.default_rng(0)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    sizes = {"context_length": 64, "embedding_length": WIDTH, "feed_forward_length": WIDTH, "block_count": 1}
    for key, value in (sizes | {"attention.head_count": 2, "vocab_size": WIDTH}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    layers = [f"blk.0.{name}" for name in "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()]  # noqa: SIM905
    for name in ("token_embd", "output", *layers):
        values = random.normal(0, 0.1, (WIDTH, WIDTH)).astype("f4")
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, Q8), raw_dtype=Q8)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, "f4"))
    finish(writer)
    return tmp_path / "q8.gguf"


@pytest.mark.heavy
@pytest.mark.parametrize(("cast", "kind"), [(None, "F32"), ("float16", "F16"), ("bfloat16", "BF16")])
def test_vectors_stay_float32_and_the_file_type_follows(llama, tmp_path, cast, kind):
    ckptio.convert(llama, out := tmp_path / "out.gguf", dequantize=True, cast=cast, strict=True)
    reader = gguf.GGUFReader(out)
    assert {(len(each.shape), each.tensor_type.name) for each in reader.tensors} == {(1, "F32"), (2, kind)}
    assert gguf.LlamaFileType(reader.fields["general.file_type"].contents()).name.endswith(f"_{kind}")
    if not shutil.which("llama-bench"):
        pytest.skip("needs llama.cpp on PATH")
    command = ["llama-bench", "-m", out, "-p", "4", "-n", "2", "-r", "1", "-t", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "tg2" in done.stdout, done.stderr


def test_the_first_part_alone_is_a_doubt(llama, tmp_path):
    ckptio.convert(llama, tmp_path / "parts", to="gguf", max_shard_size=20_000, strict=True)
    first = shutil.copy(min((tmp_path / "parts").glob("*.gguf")), tmp_path / "renamed.gguf")
    assert "of a split GGUF" in ckptio.plan(first, tmp_path / "whole.gguf").doubts[0]
    assert "of a split GGUF" in ckptio.verify(first).doubts[0]
    assert not ckptio.plan(tmp_path / "parts", tmp_path / "whole.gguf").doubts


def test_no_architecture_is_a_doubt_for_a_model_and_not_for_plain_tensors(tmp_path):
    plain = ckptio.Checkpoint({"w": np.ones(2)})
    with pytest.raises(ckptio.DoubtError, match=r"plain container.*--allow no-architecture"):
        ckptio.convert(plain.replace(config={"model_type": "llama"}), tmp_path / "m.gguf")
    report = ckptio.convert(plain, tmp_path / "m.gguf")
    assert (report.codes, report.doubts) == (["plain-container"], [])
    assert ckptio.verify(tmp_path / "m.gguf").doubts == []


def test_long_names_are_kept_but_not_made(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "sd1")
    writer.add_tensor(name := "block." * 15, np.ones((4, 4), "f4"))
    finish(writer)
    ckptio.Plan.from_json(ckptio.plan(tmp_path / "a.gguf", tmp_path / "b.gguf").to_json()).run()
    assert [each.name for each in gguf.GGUFReader(tmp_path / "b.gguf").tensors] == [name]
    with pytest.raises(ckptio.PlanError, match="63 bytes"):
        ckptio.plan(tmp_path / "a.gguf", tmp_path / "c.gguf", rename=[("^", "x")])
