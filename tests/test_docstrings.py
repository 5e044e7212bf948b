"""Every public function and class names its arguments, and has an example that runs."""

import doctest
import inspect
import json
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptio

plt.switch_backend("agg")


def public():
    for module in (ckptio, ckptio.plot, ckptio.plugin):
        for name in module.__all__:
            if inspect.isclass(value := getattr(module, name)) or inspect.isfunction(value):
                yield f"{module.__name__}.{name}", value
            bases = value.__mro__ if module is ckptio and inspect.isclass(value) else ()
            # What a class has from `_integrations` is another library's protocol, and not for users to call.
            bases = [base for base in bases if re.match(r"ckptio\.(?!_integrations)", base.__module__)]
            for method in (m for base in bases for m in vars(base)):
                if not method.startswith("_") and callable(member := getattr(value, method, None)):
                    yield f"{name}.{method}", member


PUBLIC = dict(public())


@pytest.fixture
def models(tmp_path, monkeypatch):
    """The folders that the examples open."""
    matrix = np.linspace(-1, 1, 128 * 128, dtype=np.float32).reshape(128, 128)
    embedding, lora = np.arange(12, dtype=np.float32).reshape(4, 3), "base_model.model.layers.0.q_proj.lora"
    for folder, stem, config, tensors in [
        ("model", "", {"hidden_size": 128}, {"embed.weight": embedding, "layers.0.q_proj.weight": matrix}),
        (
            "tuned",
            "",
            {"hidden_size": 128},
            {"embed.weight": embedding + 1, "layers.0.q_proj.weight": matrix},
        ),
        (
            "lora",
            "adapter_",
            {"peft_type": "LORA", "r": 1},
            {f"{lora}_A.weight": matrix[:1], f"{lora}_B.weight": matrix[0, :, None]},
        ),
    ]:
        (tmp_path / folder).mkdir()
        save_file(tensors, tmp_path / folder / f"{stem}model.safetensors")
        (tmp_path / folder / f"{stem}config.json").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


MARKS = {
    "ckptio.from_pretrained": pytest.mark.heavy,
    "ckptio.StorageReader": pytest.mark.filterwarnings("ignore:torch.distributed is"),
}


# Ray runs only in a network namespace, where tests/integrations/ray_pipeline.py tries its example.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, ())) for name in PUBLIC if name != "Checkpoint.to_ray"]
)
def test_the_example_runs(models, name):
    names = {"ckptio": ckptio, "np": np}
    if not name.startswith("ckptio."):
        names |= {"ckpt": (ckpt := ckptio.open("model")), "w": ckpt["embed.weight"]}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__ or "", names, name, None, None)
    for each in example.examples:  # A traceback spells out the private module of an error's class.
        each.exc_msg = each.exc_msg and f"...{each.exc_msg}"
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert (failed, tried > 0) == (0, True)


@pytest.mark.parametrize("name", [name for name, each in PUBLIC.items() if not inspect.isclass(each)])
def test_every_argument_is_explained(name):
    words = set(re.findall(r"\w+", PUBLIC[name].__doc__.partition(">>>")[0]))
    assert set(inspect.signature(PUBLIC[name]).parameters) - {"self"} <= words


@pytest.mark.parametrize("function", [ckptio.convert, ckptio.convert_many])
def test_the_signature_shows_the_options(function):
    options = inspect.signature(function).parameters
    assert (options["max_shard_size"].default, "cast" in options, "options" in options) == (
        "5GB",
        True,
        False,
    )
