"""Ranges of numbers in globs."""

import fnmatch

import numpy as np
import pytest
from hypothesis import given, strategies as st

import ckptio
from ckptio._core.globs import as_ranges, glob_matcher


def model(pattern, numbers):
    return ckptio.Checkpoint({pattern.format(n): np.ones((2, 2), np.float32) for n in numbers})


@given(st.integers(0, 1200), st.integers(0, 1200))
def test_a_range_means_its_numbers(a, b):
    low, high = sorted((a, b))
    matches = glob_matcher(f"*.[{low}-{high}].w")
    assert [n for n in range(1300) if matches(f"layers.{n}.w")] == list(range(low, high + 1))


@given(st.sets(st.integers(0, 40), min_size=2) | st.integers(2, 5).map(lambda step: range(1, 41, step)))
def test_what_is_printed_reads_back(numbers):
    matches = glob_matcher(f"h.[{as_ranges(map(str, numbers))}].w")
    assert [n for n in range(60) if matches(f"h.{n}.w")] == sorted(numbers)


@pytest.mark.parametrize("pattern", ["layers.{}.w", "{}.w", "w.{}", "block{}.w", "layer_{}/w", "h.{:02}.w"])
@pytest.mark.parametrize("numbers", [range(30), range(0, 31, 2), [*range(3), *range(10, 16), 29]])
def test_a_row_of_the_view_selects_its_tensors(pattern, numbers):
    some = model(pattern, numbers)
    (label,) = (word for word in str(some).split() if "[" in word and "]" in word)
    assert list(model(pattern, range(120)).select(label)) == list(some)


@pytest.mark.parametrize(
    "glob",
    [
        "h.[01].w",
        "h.[012].w",
        "h.[0-3].w",
        "h.[!0-3].w",
        "h.[12]*",
        "h.1[0-35].w",
        "h.[1-2]*",
        "h.[0-9][0-9].w",
    ],
)
def test_other_brackets_hold_characters(glob):
    names = [f"h.{n}.w" for n in range(40)]
    assert list(filter(glob_matcher(glob), names)) == fnmatch.filter(names, glob)


@pytest.mark.parametrize(
    "text",
    [
        "15-10",
        "0,2,…,7",
        "0,…,8",
        "0,2,…",
        "10:15",
        "1:3",
        "20-",
        "2-",
        "!0-14",
        "10-15,",
        "10\u201315",
        "'10', '11'",
    ],
)
def test_a_senseless_range_is_refused(text):
    with pytest.raises(ValueError, match="no range of numbers"):
        model("h.{}.w", range(20)).select(f"h.[{text}].w")


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ([10, 11], [10, 11]),
        (np.arange(9, 12), [9, 10, 11]),
        ("[1 - 3]", [1, 2, 3]),
        ("[0-1, 29]", [0, 1, 29]),
    ],
)
def test_spaces_change_nothing(text, numbers):
    assert list(model("h.{}.w", range(30)).select(f"h.{text}.w")) == [f"h.{n}.w" for n in numbers]


@pytest.mark.parametrize("pattern", ["h.{}.w", "{}.w", "w.{}", "layer_{}/w"])
def test_a_level_that_may_be_one_number_or_two_is_refused(pattern):
    with pytest.raises(ckptio.PlanError, match=r"write 29 or \[2,9\]"):
        model(pattern, range(30)).select(pattern.format([29]))


def test_every_glob_has_ranges(tmp_path):
    ckpt, glob, names = model("h.{}.w", range(30)), "h.[9-11].*", ["h.9.w", "h.10.w", "h.11.w"]
    assert ckpt.stats(glob)["name"].to_pylist() == ckptio.diff(ckpt, ckpt, glob)["name"].to_pylist() == names
    assert [n for n, t in ckpt.cast("float16", keep=glob).items() if t.dtype == "float32"] == names
    ckptio.convert(ckpt, tmp_path / "cut.safetensors", exclude=glob)
    assert set(ckpt) - set(ckptio.open(tmp_path / "cut.safetensors")) == set(names)
