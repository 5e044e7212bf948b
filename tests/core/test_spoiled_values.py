"""Computed values are judged as they stream, tensor by tensor."""

import numpy as np
import pytest
import torch
from torch import nn

import ckptio
from support.models import lay_out
from support.values import assert_same, load_shards

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LAYER = "model.layers.0.self_attn.q_proj"
WEIGHT = f"{LAYER}.weight"
FLOAT8 = [f"float8_{kind}" for kind in ("e5m2", "e5m2fnuz", "e4m3fn", "e4m3fnuz", "e8m0fnu")]
ODD = torch.tensor([np.inf, -np.inf, np.nan, 1.0])


@pytest.fixture
def found(tmp_path):
    """The doubts of a conversion that goes on despite them, each as its code and its tensor."""

    def convert(source, **options):
        source = ckptio.Checkpoint(source) if type(source) is dict else source
        report = ckptio.convert(source, tmp_path / "out", strict=False, overwrite=True, **options)
        return [(note.code, *note.subjects) for note in report.notes if note.level == "doubt"]

    return convert


def lazy(value):
    return ckptio.Checkpoint({"w": value})["w"]


@pytest.mark.parametrize(
    ("source", "target", "tiny"),
    [
        (torch.float32, "float16", 1e-8),
        (torch.bfloat16, "float16", 1e-8),
        (torch.float64, "float32", 1e-60),
        (torch.float64, "bfloat16", 1e-60),
        (torch.float16, "float8_e4m3fn", 5e-4),
        (torch.float32, "float8_e5m2", 1e-6),
        (torch.float32, "float8_e4m3fnuz", 1e-4),
    ],
)
def test_only_a_tensor_that_becomes_all_zero_is_a_doubt(found, source, target, tiny):
    tensors = {
        "lost": [0, -tiny, tiny],
        "few": [tiny, -tiny, 1],
        "zero": [0, -0.0],
        "odd": [tiny, np.nan],
        "empty": [],
    }
    tensors = {name: torch.tensor(values, dtype=source) for name, values in tensors.items()}
    assert found(tensors, cast=target) == [("all-zero", "lost")]


@pytest.mark.parametrize("place", [0, 30_000, -1])
def test_a_tensor_is_judged_whole_however_it_is_cut(found, tmp_path, place):
    lost, kept = torch.zeros(60_000), torch.full((60_000,), 1e-9)
    lost[place], kept[place] = 1e-9, 1
    lay_out(tmp_path, {"in.safetensors": {"lost": lost, "kept": kept.reshape(200, 300)}})
    source = ckptio.open(tmp_path / "in.safetensors")
    source = source.replace({**source, "turned": source["kept"].T})
    assert found(source, cast="float16", memory="64kB") == [("all-zero", "lost")]


@pytest.mark.parametrize(
    ("code", "tensor"),
    [("all-zero", lazy(torch.full((3,), 1e-9)).cast("float16")), ("non-finite", lazy(torch.ones(3)) / 0)],
)
def test_a_spoiled_tensor_stops_the_run_and_each_rerun(tmp_path, code, tensor):
    def convert(**options):
        return ckptio.convert(ckptio.Checkpoint({"w": tensor}), tmp_path / "out", **options)

    with pytest.raises(ckptio.DoubtError, match=f"'w'.*--allow {code}"):
        convert()
    assert not list(tmp_path.glob("out/*.safetensors"))
    assert convert(allow=code).codes == [code]
    with pytest.raises(ckptio.DoubtError, match=f"--allow {code}"):
        convert()


@pytest.mark.parametrize(
    "compute",
    [
        lambda w: w * 1e30,
        lambda w: w + w * 300,
        lambda w: 1 / (w - w),
        lambda w: (w - w) / (w - w),
        lambda w: (w - w) / 0,
        lambda w: w * float("nan"),
        lambda w: w + float("inf"),
        lambda w: w @ w,
    ],
)
def test_arithmetic_that_makes_a_value_non_finite_is_a_doubt(found, compute):
    tensors = {"w": compute(lazy(torch.full((2, 2), 2e36))), "odd": compute(lazy(torch.full((2, 2), np.nan)))}
    assert found(tensors) == [("non-finite", "w")]


@pytest.mark.parametrize("target", ["float64", "bfloat16", "float16", *FLOAT8])
def test_values_that_were_not_finite_are_no_doubt(found, target):
    odd, signalling = lazy(ODD), lazy(np.array([0x7F800001], "u4").view("f4"))
    tensors = {
        "cast": odd * 1,
        "less": odd - odd,
        "none": odd * 0,
        "ratio": odd / odd,
        "loud": signalling + 1,
    }
    tensors |= {str(kind): ODD.to(kind) for kind in (torch.float64, torch.float16, torch.bfloat16)}
    assert found(tensors, cast=target) == []


def test_large_values_that_fit_are_no_doubt(found):
    assert found({"w": torch.full((1000,), 3e38)}, cast="bfloat16") == []


def test_an_average_is_judged(found):
    a = {
        "huge": torch.full((2,), 3e38),
        "mask": ODD,
        "cancels": torch.ones(2),
        "tiny": torch.full((2,), 1e-9),
    }
    b = a | {"mask": -ODD, "cancels": -torch.ones(2)}
    mean = ckptio.average([ckptio.Checkpoint(a), ckptio.Checkpoint(b)])
    assert found(mean, cast="float16") == [("non-finite", "huge"), ("all-zero", "tiny")]


@pytest.mark.parametrize(
    ("weight", "factor", "cast", "codes"),
    [
        (1.0, np.nan, None, ["non-finite"]),
        (1.0, 1e30, None, ["non-finite"]),
        (1.0, 1e3, "float16", ["cast-overflow"]),
        (1e-9, 1e-9, "float16", ["all-zero"]),
        (np.nan, 1.0, None, []),
        (0.0, 0.0, "float16", []),
    ],
)
def test_a_merge_is_judged(found, weight, factor, cast, codes):
    factors = {"A": torch.full((2, 4), factor), "B": torch.full((4, 2), factor)}
    adapter = ckptio.Checkpoint(
        {f"base_model.model.{LAYER}.lora_{name}.weight": each for name, each in factors.items()},
        config={"peft_type": "LORA", "r": 2, "lora_alpha": 2},
    )
    merged = ckptio.Checkpoint({WEIGHT: torch.full((4, 4), weight)}).merge_adapter(adapter)
    assert found(merged, cast=cast) == [(code, WEIGHT) for code in codes]


@pytest.mark.parametrize(
    ("scale", "dtype", "code"),
    [(1e37, "float32", "non-finite"), (1e3, "float16", "cast-overflow"), (1e-12, "float16", "all-zero")],
)
def test_dequantising_is_judged(found, scale, dtype, code):
    quantised = ckptio.Checkpoint({WEIGHT: torch.ones(4, 4)}).quantize("fp8").stored
    quantised = quantised.replace({**quantised, f"{WEIGHT}_scale": torch.full((4, 1), scale)})
    assert found(quantised.dequantize(dtype)) == [(code, WEIGHT)]


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block", "int8", "int4"])
@pytest.mark.parametrize(("dtype", "least"), [(torch.float16, 2.0**-24), (torch.float32, 2.0**-149)])
def test_quantising_keeps_even_the_least_values(found, tmp_path, scheme, dtype, least):
    weight = torch.full((128, 128), least, dtype=dtype)
    assert found({WEIGHT: weight}, quantize=scheme) == []
    assert_same(ckptio.open(tmp_path / "out").dequantize(), {WEIGHT: weight.float()})


def test_a_cast_before_quantising_is_judged(found):
    assert ("all-zero", WEIGHT) in found({WEIGHT: torch.full((4, 4), 1e-9)}, cast="float16", quantize="fp8")


def test_quantising_nothing_warns_at_once_and_stops_the_conversion(tmp_path):
    dense = {WEIGHT: torch.ones(4, 4)}
    with pytest.warns(UserWarning, match="no linear layer is left"):
        result = ckptio.Checkpoint(dense).quantize("fp8-block")
    with pytest.raises(ckptio.DoubtError, match="--allow nothing-quantized"):
        ckptio.convert(result, tmp_path / "out")
    ckptio.convert(result, tmp_path / "out", allow="nothing-quantized")
    assert_same(load_shards(tmp_path / "out"), dense)


@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize(("value", "code"), [(1e6, "cast-overflow"), (1e-9, "all-zero")])
def test_load_into_stops_at_spoiled_values(value, code, is_strided):
    module, weight = nn.Linear(2, 3, bias=False).half(), torch.full((3, 2), value)
    if is_strided:
        module.weight = nn.Parameter(torch.ones(2, 3).half().T)
    source = ckptio.Checkpoint({"weight": weight})
    with pytest.raises(ckptio.DoubtError, match=f"'weight'.*--allow {code}"):
        source.load_into(module, strict=False)
    with pytest.warns(UserWarning, match="'weight'") as warned:
        source.load_into(module, allow=code)
    assert warned[0].message.note.code == code and torch.equal(module.weight, weight.half())


def test_load_into_stops_at_an_edits_doubt_before_anything_changes():
    module = nn.Linear(1, 1, bias=False)
    before = module.weight.item()
    configs = [{"model_type": "own", "activation": each} for each in ("relu", "gelu")]
    mean = ckptio.average([ckptio.Checkpoint({"weight": torch.full((1, 1), 7.0)}, config=c) for c in configs])
    with pytest.raises(ckptio.DoubtError, match="--allow unlike-models"):
        mean.load_into(module)
    assert module.weight.item() == before
    mean.load_into(module, allow=["unlike-models"])
    assert module.weight.item() == 7


def test_load_into_takes_one_shard_after_another(tmp_path):
    module, wanted = nn.Linear(2, 2), {"weight": torch.ones(2, 2), "bias": torch.ones(2)}
    ckptio.convert(ckptio.Checkpoint(wanted), tmp_path / "out", max_shard_size=1)
    for shard in (tmp_path / "out").glob("*.safetensors"):
        ckptio.open(shard).load_into(module, strict=False)
    assert_same(module.state_dict(), wanted)
