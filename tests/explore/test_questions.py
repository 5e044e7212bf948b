"""What `stats` and `diff` tell a researcher: their columns, their displays and their commands."""

import json
import re
import threading

import gguf
import ml_dtypes
import numpy as np
import pyarrow.compute as pc
import pytest
from safetensors.numpy import save_file

import ckptio
from ckptio._cli.main import application
from ckptio._explore import table_view
from ckptio._explore.marking import mark_of
from seeds.gguf import save

UP = "model.layers.{}.up.weight".format


def arrays(layers=40):
    random = np.random.default_rng(0)
    names = [name for n in range(layers) for name in (UP(n), f"model.layers.{n}.down.weight")]
    return {name: random.normal(0, 0.02, (8, 8)).astype(np.float32) for name in ["embed", *names]}


def damaged():
    tensors = {name: each * np.float32(1.01) for name, each in arrays().items()}
    tensors[UP(17)][:], tensors[UP(23)][:], tensors[UP(25)][0, 1] = 0, np.nan, np.inf
    tensors[UP(11)] *= 20
    return tensors


def rows(table):
    return {row["name"]: row for row in table.to_pylist()}


def lines(table):
    return list(table_view.as_lines(table_view.shown(table, mark_of(table))))


def listed(table):
    return [line.split()[0] for line in lines(table) if line.startswith(("model.", "embed"))]


@pytest.fixture
def run(capsys):
    def run(*args):
        with pytest.raises(SystemExit):
            application()(list(map(str, args)))
        out = capsys.readouterr().out
        return json.loads(out)["tensors"] if "--json" in args else out

    return run


@pytest.fixture
def paths(tmp_path):
    save_file(arrays(), tmp_path / "a.safetensors")
    save_file(damaged(), tmp_path / "b.safetensors")
    return tmp_path / "a.safetensors", tmp_path / "b.safetensors"


@pytest.mark.parametrize("memory", ["16KiB", "512MiB"])
def test_damage_never_measures_as_no_change(memory):
    sound = np.ones(9000, np.float32)
    partly = np.where(np.arange(9000) < 6000, np.float32("nan"), sound)
    b = {"all": sound * np.nan, "partly": partly, "moved": partly * 2, "both": sound * np.inf}
    found = rows(ckptio.diff(dict.fromkeys(b, sound) | {"both": b["both"]}, b, memory=memory))
    assert [row["not_finite"] for row in found.values()] == [9000, 6000, 6000, 0]
    for column, moved in [("max_abs", 1), ("rel_l2", 1), ("cosine", 1), ("l2", 3000**0.5)]:
        assert [row[column] for row in found.values()] == [None, None, pytest.approx(moved), None]
    stats = ckptio.Checkpoint(b).stats(memory=memory)
    assert stats["absmax"].to_pylist() == [None, 1, 2, None]
    assert stats["l2"].is_null().to_pylist() == [True, False, False, True]


def test_tables_have_layers_and_parts():
    ckpt = ckptio.Checkpoint(dict.fromkeys(["h.12.experts.3.fc1.w", "proj_1.w"], np.ones(1)))
    for table in (ckpt.table(), ckpt.stats(), ckptio.diff(ckpt, ckpt)):
        assert table["layer"].to_pylist() == [12, None]
        assert table["part"].to_pylist() == ["h.*.experts.3.fc1.w", "proj_1.w"]


def test_own_columns():
    tensors, seen = arrays(12), []
    columns = {
        "sum": lambda t: t.sum(),
        "corner": lambda t: t.cast("bfloat16")[0, 0],
        "rows": lambda t: t.max(1),
    }
    table = ckptio.Checkpoint(tensors).stats("*.up.*", columns=columns, progress=lambda *at: seen.append(at))
    assert table["name"].to_pylist() == list(map(UP, range(12)))
    for name, row in rows(table).items():
        assert row["sum"] == pytest.approx(tensors[name].sum(dtype=np.float64))
        assert row["corner"] == tensors[name][0, 0].astype(ml_dtypes.bfloat16).item()
        assert row["rows"] == tensors[name].max(1).tolist()
    assert seen == sorted(seen)
    assert seen[-1] == (2 * 12 * 256,) * 2
    assert lines(table)[1].split()[:4] == ["name", *columns]


def test_own_functions_run_together_only_while_they_fit(monkeypatch):
    monkeypatch.setattr("ckptio._explore.own_columns.CORES", 2)
    ckpt, meeting = ckptio.Checkpoint({name: np.ones(4096) for name in "ab"}), threading.Barrier(2)
    assert set(ckpt.stats(columns={"x": lambda t: meeting.wait(30)})["x"].to_pylist()) == {0, 1}
    with pytest.raises(ckptio.PlanError, match="BrokenBarrierError"):
        ckpt.stats(columns={"x": lambda t: meeting.wait(0.1)}, memory="64KiB")


def test_mistakes_in_own_columns_are_named():
    ckpt = ckptio.Checkpoint({"matrix": np.ones((2, 2)), "vector": np.ones(2)})
    with pytest.raises(ckptio.PlanError, match="column 'width' of tensor 'vector': IndexError") as raised:
        ckpt.stats(columns={"width": lambda t: t.shape[1]})
    assert isinstance(raised.value.__cause__, IndexError)
    with pytest.raises(ckptio.PlanError, match="column 'x' of tensor 'vector'"):
        ckpt.stats("v*", columns={"x": lambda t: object()})
    with pytest.raises(ckptio.PlanError, match="int64 for 'matrix', string for 'vector'"):
        ckpt.stats(columns={"x": lambda t: 1 if t.ndim == 2 else "no"})
    with pytest.raises(ValueError, match="column 'max' of its own"):
        ckpt.stats(columns={"max": len})
    with pytest.raises(TypeError, match="columns is a dict"):
        ckpt.stats(columns=[len])


def test_a_glob_of_a_diff_may_match_on_one_side():
    a, b = {"w": np.ones(1), "v": np.ones(1)}, {"w": np.ones(1), "new": np.ones(1)}
    assert ckptio.diff(a, b, "w", "n*")["status"].to_pylist() == ["equal", "only_b"]
    with pytest.raises(ValueError, match="no tensor matches 'x'"):
        ckptio.diff(a, b, "w", "x")


def test_added_tokens_leave_the_shared_rows_to_measure():
    a = {"embed": np.ones((5, 3)), "bias": np.ones(5), "norm": np.ones(3), "wider": np.ones((5, 3))}
    b = {"embed": np.full((7, 3), 1.5), "bias": np.ones(7), "norm": np.ones(4), "wider": np.ones((7, 4))}
    for table in (ckptio.diff(a, b), ckptio.diff(b, a)):
        assert table["max_abs"].to_pylist() == [0.5, 0, None, None]
        assert rows(table)["embed"]["note"].endswith("measured over the first 5 rows")
        assert lines(table)[0] == "4 shape (1 with changed values, 1 with equal values)"


def test_a_gguf_is_lined_up_with_its_source(tmp_path):
    q, up = np.random.default_rng(0).standard_normal((2, 16, 32), np.float32)
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_embedding_length(16)
    writer.add_head_count(2)
    writer.add_tensor("blk.0.attn_q.weight", q.reshape(2, 2, 4, 32).swapaxes(1, 2).reshape(16, 32))
    q8 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("blk.0.ffn_up.weight", gguf.quantize(up, q8), raw_dtype=q8)
    save(writer)
    source = {"model.layers.0.self_attn.q_proj.weight": q, "model.layers.0.mlp.up_proj.weight": up}
    for sides in [(source, path), (path, source)]:
        assert ckptio.diff(*sides)["status"].to_pylist() == ["equal", "changed"]
        assert 0 < ckptio.diff(*sides, "*.mlp.*")["rel_l2"][0].as_py() < 0.01
    assert list(rows(ckptio.diff(path, path))) == list(ckptio.open(path))


def test_what_stands_out_comes_first():
    for table in (ckptio.Checkpoint(damaged()).stats(), ckptio.diff(arrays(), damaged())):
        assert listed(table)[:5] == [UP(23), UP(25), UP(17), UP(11), "embed"]
        assert re.search("1 all zero. 1 outlying$", lines(table)[0])
    assert listed(ckptio.Checkpoint(arrays()).stats())[:2] == ["embed", UP(0)]


def test_a_sorted_table_keeps_its_order_and_hides_nothing():
    shown = listed(ckptio.Checkpoint(damaged()).stats().sort_by("mean"))
    assert shown[-1] == UP(23)
    assert {UP(25), UP(17), UP(11)} < set(shown)


def test_hundreds_of_dead_tensors_are_all_named():
    names = [f"h.{layer}.experts.{n}.w" for layer in range(20) for n in range(30)]
    dead = set(names[:400]) - {names[77]}
    ckpt = ckptio.Checkpoint({name: np.full(2, np.nan if name in dead else 1) for name in names})
    shown = lines(ckpt.stats())
    globs = [
        line.split()[-1] if "also" in line else line.split()[0] for line in shown if re.search("also|!", line)
    ]
    assert set(ckpt.select(*globs)) == dead
    assert len(shown) < 60


def test_a_diff_is_headed_by_its_total_and_movers():
    a = arrays(3) | {"steps": np.array([10**6])}
    b = a | {UP(1): a[UP(1)] * 2, "embed": a["embed"] * 1.5}
    total = np.linalg.norm([a[UP(1)], a["embed"] / 2]) / np.linalg.norm(list(arrays(3).values()))
    a, b = (dict(ckptio.Checkpoint(side)) for side in (a, b))
    table = ckptio.diff(a | {"head": a["embed"]}, b | {"head": b["embed"]})
    assert lines(table)[1:3] == [f"total change: rel_l2 {total:.4g}", f"moved most: {UP(1)} (rel_l2 1)"]
    assert lines(table.filter(pc.field("name") == UP(1)))[1] == "total change: rel_l2 1"
    destroyed = {name: each * np.nan for name, each in arrays(3).items()}
    assert lines(ckptio.diff(arrays(3), destroyed))[1] == "total change: NaN or infinity in 7 tensors"
    assert lines(ckptio.diff(destroyed, destroyed))[0] == "7 equal; 7 with nothing finite on either side"


def test_other_dtypes_still_say_what_changed():
    a = {"exact": np.ones(2, np.float32), "rounded": np.full(2, 0.1, np.float32)}
    table = ckptio.diff(a, ckptio.Checkpoint(a).cast("bfloat16"))
    assert lines(table)[0] == "2 dtype (1 with changed values, 1 with equal values)"


def test_sort_and_top(run, paths):
    def names(*args):
        return [row["name"] for row in run(*args, "--json")]

    first = [UP(23), UP(25), UP(11)]
    assert names("stats", paths[1], "--top", 3) == names("diff", *paths, "--top", 3) == first
    assert names("stats", paths[1], "--sort", "min", "--top", 3) == first
    assert names("stats", paths[1], "--sort", "zeros", "--top", 1) == [UP(17)]
    assert names("diff", *paths, "*.[10-17].up.*", "--sort", "max_abs", "--top", 2) == [UP(11), UP(17)]
    assert f"all zero: {UP(17)}" in run("stats", paths[1], "--top", 1)


@pytest.mark.parametrize("command", ["stats", "diff"])
def test_no_number_is_broken_at_80_columns(run, paths, monkeypatch, command):
    args = command, *(paths if command == "diff" else paths[1:])
    monkeypatch.setenv("COLUMNS", "1000")
    words = run(*args).split()
    monkeypatch.setenv("COLUMNS", "80")
    fitted = run(*args)
    assert (fitted.split(), max(map(len, fitted.splitlines())) <= 80) == (words, True)
    monkeypatch.delenv("COLUMNS")
    piped = run(*args)
    wrapped = " ".join(line[at : at + 80] for line in piped.splitlines() for at in range(0, len(line), 80))
    numbers = re.compile(r"\S*[0-9]\S*").findall
    assert numbers(wrapped) == numbers(" ".join(words))
    assert len(re.search(f"{UP(3)}.*", piped)[0].split()) >= 6


def test_stats_of_a_run(run, tmp_path):
    for step, tensors in [(900, arrays()), (1000, damaged())]:
        (tmp_path / f"checkpoint-{step}").mkdir()
        save_file(tensors, tmp_path / f"checkpoint-{step}" / "model.safetensors")
    assert [(row["step"], row["nans"]) for row in run("stats", tmp_path, UP(23), "--json")] == [
        (900, 0),
        (1000, 64),
    ]
    assert f"first NaN: {UP(23)}[0, 0] at step 1000" in run("stats", tmp_path)
    assert lines(ckptio.series(tmp_path).stats())[2].split()[:2] == ["1000", UP(23)]
    save_file(arrays(), tmp_path / "model.safetensors")
    assert [len(run("stats", tmp_path, "embed", "--json", *flags)) for flags in ([], ["--steps"])] == [1, 2]
