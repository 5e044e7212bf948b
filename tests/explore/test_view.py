"""The tree of modules, as text and as HTML."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, strategies as st
from safetensors.numpy import save_file

import ckptio
from ckptio._core.html import card
from ckptio._core.notes import noted
from ckptio._explore import tree
from support.browsers import chromium, jupyterlab

MARKUP = '</span></details><img src=x onerror="window.ran=1"><script>window ran</script>&amp;'
CONTROLS = "\x1b[2J\r\n\u202e\x9b"


def build(names, size=lambda name: 4, **options):
    return ckptio.Checkpoint({name: np.zeros(size(name), np.float32) for name in names}, **options)


def labels(checkpoint):
    """The first column of the printed tree."""
    return [re.match(r"[│├└─ ]*\S*", line)[0] for line in str(checkpoint).split("\n\n")[1].splitlines()]


def transformer(layers=32):
    parts = ["attn.q.weight", "attn.k.weight", "mlp.weight"]
    return ["embed.weight", *sorted(f"layers.{n}.{part}" for n in range(layers) for part in parts)]


def test_repeated_layers_fold():
    checkpoint = build(transformer())
    expected = [
        "embed.weight",
        "layers.[0-31]",
        "├─ attn",
        "│  ├─ k.weight",
        "│  └─ q.weight",
        "└─ mlp.weight",
    ]
    assert labels(checkpoint) == expected
    assert re.search(r"mlp.weight +32 × float32 \[4\] +512 B", str(checkpoint))


@pytest.mark.parametrize(
    ("names", "wide", "expected"),
    [
        ([f"h.{n}.w" for n in range(12)], ["h.0.w", "h.5.w"], ["h.[0,5].w", "h.[1-4,6-11].w"]),
        ([f"h.{n}.e.{e}.w" for n in range(3) for e in range(8)], [], ["h.[0-2].e.[0-7].w"]),
        ([f"net/block_{n}/kernel" for n in range(4)], [], ["net/block_[0-3]/kernel"]),
        (["ln_1.w", "ln_2.w"], [], ["ln_1.w", "ln_2.w"]),
        ([f"h.{n}.w" for n in range(4)], ["h.0.w"], ["h.0.w", "h.[1-3].w"]),
        (["a", "a.b"], [], ["a", "a.b"]),
    ],
)
def test_only_what_is_alike_folds(names, wide, expected):
    assert labels(build(names, lambda name: 8 if name in wide else 4)) == expected


@given(st.sets(st.text("ab012.[", max_size=7), max_size=40), st.none() | st.integers(24, 40))
def test_the_tree_accounts_for_every_tensor(names, most):
    checkpoint = build(sorted(names), lambda name: name.count("2"))

    def check(rows, tensors, nbytes):
        assert (sum(row.tensors for row in rows), sum(row.nbytes for row in rows)) == (tensors, nbytes)
        for row in rows:
            assert row.children or row.dtype or most
            if row.children:
                check(row.children, row.tensors, row.nbytes)

    check(tree.rows(checkpoint._overview().root, most), len(names), checkpoint.nbytes)


def test_the_facts_count_ties_once_and_cost_no_request(tmp_path, web):
    import torch

    table = torch.zeros(1000, 300, dtype=torch.bfloat16)
    state = {
        "embed": table,
        "head": table,
        "norm": torch.ones(100_000),
        "ghost": table.to("meta"),
        "epoch": 7,
    }
    torch.save(state, tmp_path / "m.pt")
    checkpoint = ckptio.open(web.url("m.pt"))
    web.log.clear()
    text, page = str(checkpoint), " ".join(re.sub("<[^>]*>", " ", checkpoint._repr_html_()).split())
    for fact in [
        "format torch",
        "size 1.0 MB",
        "parameters 400.0 k",
        "tensors 3",
        "bfloat16 75.0%",
        "float32 25.0%",
    ]:
        assert fact in text
        assert fact in page
    assert "tied head: embed\nmetadata epoch: 7\nskipped ghost: " in text
    assert "Tied 1 head = embed Metadata 1 epoch 7 Skipped 1 ghost" in page
    assert "[2, 300]" in checkpoint["head"][:2]._repr_html_()
    assert repr(checkpoint["head"][:2]) == "<Tensor 'head' bfloat16 [2, 300] 1.2 kB>"
    assert "head" not in str(checkpoint.select("norm"))
    assert not web.log


@pytest.mark.parametrize(
    "name",
    [
        lambda n: f"layers.{n // 500}.experts.{n % 500}.w",
        lambda n: f"{n * 7919:x}",
        lambda n: ".".join(f"{n * 7919:x}x"),
        lambda n: f"{n}" + ".a" * 2000 * (n < 9),
    ],
    ids=["regular", "flat", "bushy", "deep"],
)
def test_the_view_stays_small(name):
    one = build(["w"])["w"]
    metadata = {f"key{n}": list(range(200)) for n in range(500)}
    checkpoint = ckptio.Checkpoint({name(n): one for n in range(20_000)}, metadata=metadata)
    assert len(checkpoint._repr_html_()) < 170_000
    assert len(str(checkpoint).splitlines()) < 220


def test_no_tensors_and_empty_ones():
    assert "tensors 0" in str(build([]))
    assert "float32 [0]" in build([""], lambda name: 0)._repr_html_()


def test_control_characters_are_spelled_out():
    one = build(["w"])["w"]
    checkpoint = ckptio.Checkpoint({CONTROLS: one, f"a.{CONTROLS}": one}, metadata={CONTROLS: CONTROLS})
    tensor = checkpoint[CONTROLS]
    for form in [*str(checkpoint).split("\n"), checkpoint._repr_html_(), repr(tensor), tensor._repr_html_()]:
        assert form.isprintable()
    assert str(checkpoint).count(repr(CONTROLS)[1:-1]) == 6


def test_a_card_is_capped():
    page = card("title", {}, ["file"], [["x" * 10_000]] * 1000, [noted("subtree-chosen", "note")] * 60)
    assert len(page) < 30_000
    assert "and 950 more" in page
    assert "and 10 more" in page


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(params=["no style sheet", "JupyterLab"])
def untrusted(request, browser, tmp_path):
    """Shows HTML as a notebook that is not trusted does."""
    import nbformat

    page = browser.new_page()

    def stripped(html):
        page.set_content(re.sub("<style>.*</style>", "", html))
        return page

    def in_a_notebook(html):
        cell = nbformat.v4.new_code_cell(
            outputs=[nbformat.v4.new_output("display_data", {"text/html": html})]
        )
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=kernel), tmp_path / "n.ipynb")
        page.goto(url("n.ipynb"), timeout=120_000)
        page.wait_for_selector(".ckptio", timeout=120_000)
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        return page

    with jupyterlab(tmp_path) if request.param == "JupyterLab" else nullcontext() as url:
        yield in_a_notebook if url else stripped
        page.close()


def test_an_untrusted_view_is_a_tree_with_columns(untrusted):
    page = untrusted(build(transformer())._repr_html_())
    assert page.locator(".ckptio style").count() == 0
    labels = ["embed.weight", "mlp.weight", "q.weight"]
    rows = [page.locator("div.ck-row", has_text=label).locator("> span") for label in labels]
    bars, sizes, details, names = ([row.nth(n).bounding_box() for row in rows] for n in range(4))
    assert names[0]["x"] + 8 < names[1]["x"] < names[2]["x"] - 8
    for column in (bars, sizes, details):
        assert len({box["x"] for box in column}) == 1
        assert [box["y"] for box in column] == pytest.approx([box["y"] for box in names], abs=8)
    assert names[2]["x"] + names[2]["width"] < details[2]["x"] < sizes[2]["x"] < bars[2]["x"]
    assert rows[1].locator("i").bounding_box()["width"] == pytest.approx(bars[1]["width"] / 3, rel=0.05)
    page.get_by_text("layers.[0-31]").click()
    assert not page.get_by_text("q.weight").is_visible()


def test_the_tree_folds_without_javascript(browser):
    page = browser.new_page(java_script_enabled=False)
    page.set_content(build(transformer())._repr_html_())
    layers, inner = page.get_by_text("layers.[0-31]"), page.get_by_text("q.weight")
    assert inner.is_visible()
    layers.click()
    assert not inner.is_visible()
    layers.click()
    assert inner.is_visible()
    bars = [bar.bounding_box()["width"] for bar in page.locator(".ck-bar > i").all()]
    assert bars[1] == pytest.approx(3 * bars[-1], rel=0.05)


def test_a_hostile_name_stays_text(browser, tmp_path):
    name = MARKUP.replace(".", "_")
    folder = tmp_path / "<img src=x>"
    folder.mkdir()
    save_file({f"{name}.a": np.ones(1), name: np.ones(2)}, folder / "m.safetensors", {MARKUP: MARKUP})
    checkpoint = ckptio.open(folder / "m.safetensors")
    filled = card(MARKUP, {MARKUP: MARKUP}, [MARKUP], [[MARKUP]], [noted("subtree-chosen", MARKUP)])
    page = browser.new_page()
    page.set_content(checkpoint._repr_html_() + checkpoint[name]._repr_html_() + filled)
    assert page.locator("img, script").count() == 0
    assert page.evaluate("window.ran") is None
    shown = page.locator("body").text_content()
    assert (shown.count(name), shown.count(MARKUP)) == (3, 8)


@pytest.mark.parametrize("colour", ["rgb(20, 20, 20)", "rgb(235, 235, 235)"])
def test_text_takes_the_colour_of_the_theme(browser, colour):
    page = browser.new_page()
    page.set_content(f'<body style="color: {colour}">{build(transformer(), metadata={"a": 1})._repr_html_()}')
    colours = page.locator(".ckptio *").evaluate_all("all => all.map(each => getComputedStyle(each).color)")
    assert set(colours) == {colour}
