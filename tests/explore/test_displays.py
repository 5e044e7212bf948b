"""Tensors and tables as IPython shows them."""

import html
import pickle
import re

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given, strategies as st
from safetensors.numpy import save_file

import ckptio


def cells(page):
    rows = re.findall("<tr[^>]*>(.*?)</tr>", page)
    return [[html.unescape(cell) for cell in re.findall("<t[dh][^>]*>(.*?)</t", row)] for row in rows]


def words(page):
    return " ".join(html.unescape(re.sub("<style>.*</style>|<[^>]*>", " ", page)).split())


def check_values(page, array):
    """Each cell must hold the value at the index that its labels give. It returns how many there are."""
    top, *rows = cells(page)
    if top[0]:
        shown = {(int(row[0][:-1]) + n,): v for row in (top, *rows) for n, v in enumerate(row[1:])}
        array = array.reshape(-1)
    else:
        shown = {
            tuple(map(int, [*filter(None, row[0].split(",")), column])): value
            for row in rows
            for column, value in zip(top[1:], row[1:])
            if value not in "…⋮"
        }
    assert {at: float(value) for at, value in shown.items()} == pytest.approx(
        {at: float(array[at]) for at in shown}, rel=1e-3
    )
    return len(shown)


def displayed(checkpoint, tensor):
    before = checkpoint.traffic
    page = tensor._repr_html_()
    assert checkpoint.traffic.requests - before.requests <= 4
    assert checkpoint.traffic.bytes - before.bytes <= 200_000
    return page


@given(st.lists(st.sampled_from([1, 2, 9, 10, 33]), min_size=1, max_size=3), st.data())
def test_the_labels_give_each_value_its_index(shape, data):
    array = np.random.default_rng(0).normal(size=shape)
    order = data.draw(st.permutations(range(len(shape))))
    page = ckptio.Checkpoint({"w": array})["w"].transpose(order)[::-1]._repr_html_()
    assert check_values(page, array.transpose(order)[::-1]) >= min(array.size, 8)


@pytest.mark.parametrize("shape", [(200, 4096), (40, 14336), (12, 200_000)])
@pytest.mark.parametrize("file", ["m.safetensors", "m.pt"])
def test_corners_stay_within_the_allowance(tmp_path, web, shape, file):
    arrays = dict(zip("ab", np.random.default_rng(0).standard_normal((2, *shape), np.float32)))
    save_file(arrays, tmp_path / "m.safetensors")
    torch.save({name: torch.tensor(each) for name, each in arrays.items()}, tmp_path / "m.pt")
    for expression in ["b", "b.T", "b[:4, :6]", "b[:, 5]", "b.reshape(-1)", "(b[:, ::-1] * 2)"]:
        checkpoint = ckptio.open(web.url(file))
        page = displayed(checkpoint, tensor := eval(expression, dict(checkpoint)))
        assert check_values(page, eval(expression, dict(arrays))) >= (24 if ":6" in expression else 2)
        assert words(page).startswith(expression.replace("-1)", f"{arrays['b'].size},)"))
        web.log.clear()
        assert (tensor._repr_html_(), repr(tensor)[:7], web.log) == (page, "<Tensor", [])
    page = displayed(checkpoint, checkpoint["a"] - checkpoint["b"])
    assert "more than 4 requests" in page or check_values(page, arrays["a"] - arrays["b"])


def test_where_the_values_cannot_be_had_it_says_why(tmp_path, web):
    np.savez_compressed(
        tmp_path / "m.npz", w=np.random.default_rng(0).normal(size=(300, 300)), small=np.ones(3)
    )
    checkpoint = ckptio.open(web.url("m.npz"))
    page = words(displayed(checkpoint, checkpoint["w"]))
    assert "shape [300, 300]" in page
    assert "not shown: the data is compressed" in page
    assert check_values(displayed(checkpoint, checkpoint["small"]), np.ones(3)) == 3
    save_file({"w": np.ones((900, 900))}, tmp_path / "m.safetensors")
    tensor = ckptio.open(web.url("m.safetensors"))["w"]
    (tmp_path / "m.safetensors").unlink()
    assert re.search(r"shape \[900, 900\].*not shown: .*was deleted", words(tensor._repr_html_()))


@pytest.mark.parametrize(
    ("array", "shown"),
    [
        (np.array(2**63 - 1), ["9223372036854775807"]),
        (np.array([True, False]), ["", "True", "False"]),
        (np.array([1 - 2j], np.complex64), ["", "1-2j"]),
        (np.array([np.nan, -np.inf, 0.5], ml_dtypes.bfloat16), ["", "NaN", "-inf", "0.5"]),
    ],
)
def test_every_kind_of_value(array, shown):
    assert cells(ckptio.Checkpoint({"w": array})["w"]._repr_html_())[-1] == shown


def test_a_quantised_weight_shows_its_values():
    name, weight = "layers.0.q_proj.weight", np.random.default_rng(0).normal(size=(128, 128))
    codes = ckptio.Checkpoint({name: weight.astype(np.float32)}).quantize("fp8")[name][2:5, :7]
    assert check_values(codes._repr_html_(), codes.dequantize().to_numpy()) == 21


def test_a_long_expression_keeps_a_short_label():
    tensor = ckptio.Checkpoint({"w": np.ones(1)})["w"]
    for _ in range(40):
        tensor = tensor + tensor
    assert len(words(pickle.loads(pickle.dumps(tensor))._repr_html_())) < 400


def test_the_view_gains_the_config_once_it_is_read(tmp_path, web):
    save_file({"w": np.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architectures": ["Llama<b>"], "hidden_size": 64}')
    checkpoint = ckptio.open(web.url("model.safetensors"))
    web.log.clear()
    assert "Llama" not in checkpoint._repr_html_()
    assert not web.log
    assert checkpoint.config["hidden_size"] == 64
    assert re.search("architecture Llama<b> .* Config 2 .* hidden_size 64", words(checkpoint._repr_html_()))


@pytest.fixture
def ipython():
    from IPython.core.interactiveshell import InteractiveShell

    yield InteractiveShell.instance()
    InteractiveShell.clear_instance()


@pytest.fixture
def show(ipython):
    return lambda value: ipython.display_formatter.format(value)[0]


def model():
    arrays = {f"layers.{n}.w": np.ones((4, 5), np.float32) for n in range(100)}
    arrays["layers.50.w"][2, 3] = np.nan
    return ckptio.Checkpoint(arrays)


def test_a_nan_is_shown_among_many_rows(show):
    stats = model().stats()
    assert type(stats) is pa.Table
    forms = show(stats)
    assert words(forms["text/html"]).startswith("100 tensors, 1 with NaN or infinity name first_nan")
    (row,) = (row for row in cells(forms["text/html"]) if row[0] == "layers.50.w")
    assert row[1] == "[2, 3]"
    assert forms["text/html"].count("#c62828") == 2
    assert re.search(r"hash\nlayers.50.w .* 1 ! .*\nlayers.0.w (?s:.*)\n… 83 more rows", forms["text/plain"])


def test_the_summary_follows_the_rows(show):
    stats, changes = model().stats(), ckptio.diff(model(), model().select("*.1?.w"), data=False)
    for table, summary in [
        (stats.filter(pc.field("nans") == 0), "99 tensors, 0 with NaN or infinity"),
        (stats.select(["name", "std"]), "100 rows"),
        (stats.slice(0, 0), "0 tensors, 0 with NaN or infinity"),
        (changes, "90 only_a, 10 equal (headers only)"),
        (model().table(), "100 tensors, 8.0 kB"),
    ]:
        assert show(table)["text/plain"].splitlines()[0] == summary


def test_other_tables_are_left_alone(show, ipython):
    plain, seen = pa.table({"name": ["a"]}), []
    before = show(plain)
    formatter = ipython.display_formatter.formatters["text/html"]
    formatter.for_type(pa.Table, seen.append)
    model().table(), model().table()
    assert show(plain) == before
    assert seen == [plain]
    for mark in ["[", "[]", '{"kind": "diff"}', '{"kind": 1, "shapes": 2}']:
        assert "name" in show(plain.replace_schema_metadata({"ckptio.display": mark}))["text/plain"]


def test_names_stay_text(show):
    name = "<img src=x>\x1b[2J"
    checkpoint = ckptio.Checkpoint({name: np.full(2, np.nan)}, config={name: name, "model_type": name})
    tables = checkpoint.stats(), checkpoint.table(), ckptio.diff(checkpoint, checkpoint)
    for value in (*tables, tables[1].append_column(name, [[name]]), checkpoint, checkpoint[name] * 2):
        forms = show(value)
        assert "<img" not in forms.get("text/html", "")
        assert "\x1b" not in "".join(forms.values())
    assert words(show(tables[0])["text/html"]).count("<img src=x>\\x1b[2J") == 1
