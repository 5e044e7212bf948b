"""`ckptio.series`: finding a run's steps, and measuring them."""

import pickle
import shutil

import numpy as np
import pytest
from safetensors.numpy import save

import ckptio


def weights(step):
    return save(
        {f"layers.{n}.{part}": np.full(4, step + n, "float32") for n in (2, 10) for part in ("mlp", "norm")}
    )


def lay_out(folder, steps):
    """`steps` has the step whose weights each file holds, or the file's bytes."""
    for name, step in steps.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(step if isinstance(step, bytes) else weights(step))
    return folder


def held(run):
    return [(step, int(ckpt["layers.2.mlp"][0].item()) - 2) for step, ckpt in run.items()]


@pytest.fixture
def trained(tmp_path):
    files = {f"checkpoint-{n}/model.safetensors": n for n in (5, 20, 100, 120)}
    return lay_out(tmp_path / "run", files | {"model.safetensors": 120, "runs/Jan04_12/events": b""})


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoint-{}/model.safetensors",
        "step_{}.safetensors",
        "epoch=0-step={}.safetensors",
        "epoch={epoch}-step={}-val_loss=0.{loss}.safetensors",
        "step{}-tokens{epoch}B/model.safetensors",
        "ep{epoch}-ba{}/model.safetensors",
        "iter_{:07d}/model.safetensors",
        "model_{}.safetensors",
        "net_g_{}.safetensors",
        "gpt2_{}.safetensors",
        "llama-3.1-8b-{}/model.safetensors",
        "model_{}_fp16.safetensors",
        "{}/default/model.safetensors",
        "global_step_{}/actor/model.safetensors",
        "checkpoints/step-{}/weights.safetensors",
    ],
)
def test_steps_come_in_the_order_of_their_numbers(tmp_path, pattern):
    files = {pattern.format(n, epoch=at, loss=9 - at): n for at, n in enumerate((3, 20, 100))}
    expected = [(3, 3), (20, 20), (100, 100)]
    assert held(ckptio.series(lay_out(tmp_path, files | {"last.safetensors": 7}))) == expected
    assert held(ckptio.series([tmp_path / name for name in reversed(files)])) == expected


def test_a_list_with_no_steps_in_its_names_keeps_its_order(tmp_path):
    lay_out(tmp_path, {"qwen-14b/model.safetensors": 1, "qwen-7b/model.safetensors": 2})
    large, small = tmp_path / "qwen-14b", ckptio.open(tmp_path / "qwen-7b")
    assert held(ckptio.series([small, large])) == [(0, 2), (1, 1)]
    assert held(ckptio.series({500: large, np.int64(0): small})) == [(0, 2), (500, 1)]


@pytest.mark.parametrize(
    "names",
    [
        ["checkpoint-200", "checkpoint-1000", "final"],
        ["ckpt_2.pt", "ckpt_10.pt", "ckpt_best.pt"],
        ["step=9.ckpt", "step=19.ckpt", "step=19-v1.ckpt"],
        ["step_500.pt", "step_1k.pt", "step_1.5k.pt"],
        ["step_500.pt", "step_1,000.pt"],
        ["qwen-7b", "qwen-14b"],
    ],
)
def test_a_list_whose_numbers_go_down_is_not_numbered_by_position(names):
    assert list(ckptio.series(names)) == list(ckptio.series(dict(enumerate(sorted(names)))))
    with pytest.raises(ckptio.PlanError, match=r"comes before .* give a dict"):
        ckptio.series(sorted(names))


def test_a_digit_in_the_stem_is_no_step(tmp_path):
    files = {f"gpt2_{n}.safetensors": n for n in (500, 1000)} | {"gpt2_best.safetensors": 7}
    assert held(ckptio.series(lay_out(tmp_path, files))) == [(500, 500), (1000, 1000)]


def test_it_is_a_lazy_mapping(trained):
    (trained / "checkpoint-5/model.safetensors").write_bytes(b"")
    run = ckptio.series(trained)
    assert repr(run) == f"<Series '{trained}': 4 steps (5, 20, 100, 120)>"
    assert (5 in run, 6 in run, run.get(6)) == (True, False, None)
    assert (list(run[20:120]), list(run[::2]), list(run[200:])) == ([20, 100], [5, 100], [])
    with pytest.raises(KeyError, match=r"no step 110: the run has 4 steps \(5, 20, 100, 120\)"):
        run[110]
    other = run[100]
    run[20].close()
    assert other["layers.2.mlp"][0].item() == 102
    assert held(pickle.loads(pickle.dumps(run))[20:100]) == held(run[20:100]) == [(20, 20)]


def test_stats_and_diff_have_a_step(trained):
    run, calls = ckptio.series(trained), []
    columns = {"total": lambda tensor: tensor.sum()}
    stats = run.stats("*.mlp", columns=columns, progress=lambda *both: calls.append(both))
    rows = [tuple(row.values()) for row in stats.select(["step", "layer", "max", "total"]).to_pylist()]
    assert rows == [(step, n, step + n, 4 * (step + n)) for step in run for n in (2, 10)]
    assert calls[-1][0] == calls[-1][1] > 0
    assert [done for done, _ in calls] == sorted(done for done, _ in calls)
    changes = run.diff("layers.2.mlp").select(["step", "max_abs"]).to_pydict()
    assert changes == {"step": [20, 100, 120], "max_abs": [15, 80, 20]}
    with pytest.raises(ckptio.PlanError, match="no tensor matches"):
        run.stats("*.attention")
    with pytest.raises(ckptio.PlanError, match="needs two steps"):
        run[120:].diff()


@pytest.mark.parametrize("damage", ["cut", "empty", "shard", "only the optimizer", "gone"])
def test_a_damaged_step_is_never_measured_or_bridged(trained, damage):
    run, file = ckptio.series(trained), trained / "checkpoint-20/model.safetensors"
    if damage in ("cut", "empty"):
        file.write_bytes(file.read_bytes()[: -4 * (damage == "cut")])
    elif damage == "gone":
        shutil.rmtree(file.parent)
    else:
        file.rename(file.with_stem("model-00001-of-00002" if damage == "shard" else "optimizer"))
    with pytest.raises(ckptio.Error, match="checkpoint-20"):
        run[20]
    with pytest.warns(UserWarning, match="stats leaves out step 20: .*checkpoint-20"):
        assert set(run.stats()["step"].to_pylist()) == {5, 100, 120}
    with pytest.warns(UserWarning, match="diff leaves out steps 20, 100: .*checkpoint-20"):
        assert set(run.diff()["step"].to_pylist()) == {120}
    with pytest.raises(ckptio.Error, match="checkpoint-20"):
        run[20:21].stats()


@pytest.mark.parametrize(
    "files",
    [
        {"tmp-checkpoint-140/model.safetensors": 0},
        {"140.orbax-checkpoint-tmp-17/model.safetensors": 0},
        {"checkpoint-140/model.safetensors": 0, "checkpoint-140-unfinished": b""},
    ],
)
def test_a_step_that_is_being_written_is_left_out(trained, files):
    with pytest.warns(UserWarning, match="unfinished steps, which are left out: .*140"):
        assert list(ckptio.series(lay_out(trained, files))) == [5, 20, 100, 120]


def test_a_step_of_several_items(tmp_path):
    files = {f"{n}/{item}/model.safetensors": n for n in (1, 2) for item in ("params", "opt_state", "ema")}
    run = ckptio.series(lay_out(tmp_path, files | {"3/ema/model.safetensors": 3}))
    assert (run[2].url, run[2].optimizer.url) == (f"{tmp_path}/2/params", f"{tmp_path}/2/opt_state")
    with pytest.raises(ckptio.FormatError, match="no weights"):
        run[3]


def test_optimizers_are_no_steps_and_go_with_their_own(tmp_path):
    state = {n: save({"state.layers.2.mlp.exp_avg": np.full(4, n, "float32")}) for n in (10, 20)}
    files = {f"model_{n:06d}.safetensors": n for n in (10, 20, 30)}
    files |= {f"optim_{n:06d}.safetensors": each for n, each in state.items()}
    run = ckptio.series(lay_out(tmp_path, files | {"optimizer.safetensors": state[10]}))
    with pytest.warns(UserWarning, match="leaves out step 30: .* has no optimizer state"):
        stats = run.optimizer.stats().select(["step", "name", "max"]).to_pydict()
    assert stats == {"step": [10, 20], "name": ["layers.2.mlp.exp_avg"] * 2, "max": [10, 20]}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["ema-step10", "model-step10", "model-step20"], "several kinds, such as 'ema-step10.safetensors'"),
        (["epoch=0-step=10", "epoch=0-step=10-v1"], "several kinds"),
        (["epoch0-step10", "epoch0-step20", "epoch1-step10"], "no one number orders"),
        (["rank0", "rank1"], "no finished steps"),
        (["model-00001-of-00002", "model-00002-of-00002"], "no finished steps"),
        (["resnet50-100", "resnet101-100"], "no finished steps"),
        (["model"], "no finished steps"),
        ([], "no finished steps"),
    ],
)
def test_what_is_not_one_run_is_refused(tmp_path, names, message):
    with pytest.raises(ckptio.Error, match=message):
        ckptio.series(lay_out(tmp_path, {f"{name}.safetensors": 0 for name in names}))


def test_bad_arguments(trained):
    with pytest.raises(ckptio.NotFoundError, match="no folder"):
        ckptio.series(trained / "absent")
    for run in ([], [3], ckptio.open(trained), {"a": trained}, {-1: trained}):
        with pytest.raises(ckptio.PlanError, match=r"series takes|whole numbers"):
            ckptio.series(run)


def test_over_http_it_takes_a_list(trained, web):
    with pytest.raises(ckptio.UnsupportedError, match="give series a list"):
        ckptio.series(web.url("run"))
    assert held(ckptio.series([web.url(f"run/checkpoint-{n}") for n in (100, 20)])) == [(20, 20), (100, 100)]


def test_on_a_filesystem(trained):
    from fsspec.implementations.dirfs import DirFileSystem
    from fsspec.implementations.local import LocalFileSystem

    fs = DirFileSystem(str(trained.parent), LocalFileSystem())
    assert held(ckptio.series("run", filesystem=fs)[100:]) == [(100, 100), (120, 120)]
    assert held(ckptio.series(["run/checkpoint-5"], filesystem=fs)) == [(5, 5)]


def test_in_a_bucket(trained, bucket):
    lay_out(trained, {"checkpoint-20/optimizer.safetensors": save({"state.w.exp_avg": np.ones(2)})})
    run = ckptio.series(bucket.upload(trained, "runs/7"), storage_options=bucket.s3.options)
    assert run.diff() == ckptio.series(trained).diff()
    assert run[20].optimizer["w.exp_avg"].sum() == 2


def test_options_go_to_one_host_only():
    urls = ["http://127.0.0.1:1/step-1.pt", "http://127.0.0.1:2/step-2.pt"]
    with pytest.raises(ckptio.PlanError, match="a credential must go to only one"):
        ckptio.series(urls, storage_options={"headers": {"Authorization": "secret"}})
