"""Small computed tensors of one structure are planned once, and go through each kernel together."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckptio
from ckptio._stream import batches, program
from support.values import assert_same

COUNT = 200


def weights(seed=0, shape=(16, 32)):
    values = np.random.default_rng(seed).normal(size=(COUNT, *shape)).astype(np.float32)
    return {f"layers.{number}.up_proj.weight": each for number, each in enumerate(values)}


def stored(folder, name, arrays):
    save_file(arrays, folder / f"{name}.safetensors")
    return ckptio.open(folder / f"{name}.safetensors")


def adapter(folder):
    random, factors = np.random.default_rng(2), {}
    for name in weights():
        for side, shape in {"A": (4, 32), "B": (16, 4)}.items():
            key = f"base_model.model.{name.removesuffix('.weight')}.lora_{side}.weight"
            factors[key] = random.normal(size=shape).astype(np.float32)
    (folder / "lora").mkdir()
    save_file(factors, folder / "lora/adapter_model.safetensors")
    (folder / "lora/adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 6}')
    return folder / "lora"


def each(function):
    return lambda a, folder: a.replace({name: function(tensor) for name, tensor in a.items()})


EDITS = {
    "cast": lambda a, folder: a.cast("float16"),
    "average": lambda a, folder: ckptio.average([a, stored(folder, "b", weights(1))], weights=[1, 3]),
    "int8": lambda a, folder: a.quantize("int8").stored,
    "int4": lambda a, folder: a.quantize("int4").stored,
    "fp8": lambda a, folder: a.quantize("fp8").stored,
    "dequantise": lambda a, folder: a.quantize("int4").dequantize(),
    "merge": lambda a, folder: a.merge_adapter(adapter(folder)),
    "broadcast": each(lambda t: abs(t) * t[:1] - 1),
    "view": each(lambda t: (t * t[:1]).reshape(32, 16) + 1),
}


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, apply = [], program.apply
    monkeypatch.setattr(program, "apply", lambda node, *arrays: calls.append(node) or apply(node, *arrays))
    return calls


@pytest.mark.parametrize("edit", EDITS)
def test_a_batch_takes_few_kernel_calls_and_gives_what_each_tensor_does_alone(tmp_path, kernel_calls, edit):
    edited = EDITS[edit](stored(tmp_path, "a", weights()), tmp_path)
    del kernel_calls[:]
    together = edited.to_numpy()
    assert len(kernel_calls) < COUNT // 4
    assert_same(together, edited)


def test_codes_and_scales_come_from_one_read_of_the_weights(tmp_path):
    model = stored(tmp_path, "a", weights(shape=(64, 64)))
    before = model.traffic
    model.quantize("int8").stored.to_numpy()
    assert model.traffic.bytes - before.bytes == model.nbytes
    assert model.traffic.requests - before.requests < 10


@pytest.mark.parametrize(("value", "words"), [(1e30, "overflowed"), (1e-30, "became zero")])
def test_only_the_spoiled_tensor_of_a_batch_is_named(tmp_path, value, words):
    arrays = weights()
    arrays["layers.7.up_proj.weight"][:] = value
    arrays["layers.9.up_proj.weight"][:] = 0
    with pytest.raises(ckptio.Error, match=words) as raised:
        ckptio.convert(stored(tmp_path, "a", arrays), tmp_path / "out", cast="float16")
    assert str(raised.value).count("layers.") == 1
    assert "layers.7." in str(raised.value)


def test_a_kernels_refusal_names_its_tensor(tmp_path):
    arrays = weights()
    arrays["layers.7.up_proj.weight"][3, 3] = np.nan
    with pytest.raises(ckptio.UnsupportedError, match=r"layers\.7\.up_proj.*NaN"):
        stored(tmp_path, "a", arrays).quantize("int8").stored.to_numpy()


@pytest.mark.parametrize("shape", [(16, 32), (1500, 1000)])
def test_a_nan_that_is_not_chosen_spoils_nothing(tmp_path, shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    model = stored(tmp_path, "a", {"v": values, "w": -values})

    def roots(bound):
        return each(lambda t: ckptio.where(t > bound, t.sqrt(), 0).cast("float16"))(model, tmp_path)

    assert not ckptio.convert(roots(0), tmp_path / "sound.safetensors").notes
    with pytest.raises(ckptio.Error, match="NaN or infinite"):
        ckptio.convert(roots(-1), tmp_path / "spoiled.safetensors")


def test_a_chain_of_element_wise_steps_gives_the_same_bytes_in_any_strips(tmp_path):
    base, tuned = np.random.default_rng(0).normal(size=(2, 700, 900)).astype(np.float16)
    model = stored(tmp_path, "a", {"base": base, "tuned": tuned})
    chain = (model["base"] + 0.5 * (model["tuned"] - model["base"]) * model["base"][:1]).cast("float16")
    base, tuned = base.astype(np.float32), tuned.astype(np.float32)
    expected = (base + 0.5 * (tuned - base) * base[:1]).astype(np.float16)
    for memory in ("256KiB", "4MiB", "512MiB"):
        ckptio.convert(
            ckptio.Checkpoint({"w": chain}), out := tmp_path / f"{memory}.safetensors", memory=memory
        )
        assert_same(load_file(out), {"w": expected})


STEPS = [
    lambda t, u: t + u,
    lambda t, u: t * 3 - 1,
    lambda t, u: abs(t).cast("bfloat16"),
    lambda t, u: t.cast("float8_e4m3fn"),
    lambda t, u: ckptio.where(t > u, t, 0.5),
    lambda t, u: (t < u).cast("int8"),
    lambda t, u: t.cast("float64") / u,
    lambda t, u: (t * u[None][0]).reshape(-1)[::-1].reshape(t.shape),
    lambda t, u: (t[..., None] * u.reshape(-1)[:3])[..., 0],
    lambda t, u: (t.reshape(-1, 1) @ u.reshape(1, -1)[:, :1]).reshape(t.shape),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(), (5,), (4, 6), (2, 3, 4)])
def test_random_expressions_give_the_same_bytes_with_no_templates(tmp_path, monkeypatch, shape):
    random = np.random.default_rng(0)
    model = stored(tmp_path, "a", {str(n): np.asarray(random.normal(size=shape), "f4") for n in range(5)})
    tensors = {}
    for number in range(40):
        picked = random.choice(len(STEPS), 3)
        for name, tensor in model.items():
            for step in picked:
                tensor = STEPS[step](tensor, model[str((int(name) + 1) % 5)])
            tensors[f"{number}.{name}"] = tensor
    together = ckptio.Checkpoint(tensors).to_numpy()
    monkeypatch.setattr(batches, "template_of", lambda node: None)
    assert_same(together, ckptio.Checkpoint(tensors).to_numpy())
