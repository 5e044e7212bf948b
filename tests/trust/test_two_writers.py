"""Of two conversions to one destination at most one succeeds, wherever the second cuts in."""

import itertools
import threading

import pytest
from safetensors.numpy import save_file

import ckptio
from ckptio._convert import inspection
from ckptio._storage.local import LocalSink
from support.proxy import behave
from support.values import assert_same, random_arrays

MODELS = {"a": random_arrays(2), "b": random_arrays(2, seed=1)}
SHARDS = {"max_shard_size": 1}
# The options of the run that is held up, and of the one that runs meanwhile.
SCENES = {
    "alike": (SHARDS, SHARDS),
    "overwriting": (SHARDS | {"overwrite": True}, SHARDS | {"overwrite": True}),
    "one file, then shards": ({}, SHARDS | {"overwrite": True}),
    "shards, then one file": (SHARDS, {"overwrite": True}),
    "a file as the destination": ({}, {"overwrite": True}),
    "another format": ({}, {"to": "torch", "overwrite": True}),
}


@pytest.fixture
def repos(tmp_path):
    for name, arrays in MODELS.items():
        (tmp_path / name).mkdir()
        save_file(arrays, tmp_path / name / "model.safetensors")
        (tmp_path / name / "config.json").write_text(f'{{"model": "{name}"}}')
    return {name: tmp_path / name for name in MODELS}


def succeeds(source, dest, **options):
    try:
        ckptio.convert(source, dest, memory="64MiB", fsync=False, **options)
    except ckptio.PlanError as error:
        assert "another conversion" in str(error) or "already holds" in str(error)
        return False
    return True


class CutIn:
    """Before the first run's nth change, the whole of a second run."""

    def __init__(self, step, second):
        self._steps, self._step, self._second, self.succeeded = itertools.count(), step, second, None
        self._running = threading.Event()

    def __call__(self):
        if not self._running.is_set() and next(self._steps) == self._step:
            self._running.set()
            self.succeeded = self._second()


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("where", ["disk", pytest.param("s3", marks=pytest.mark.heavy)])
def test_one_wins_and_its_model_is_whole(request, monkeypatch, tmp_path, repos, where, scene):
    if where == "s3":
        relay, bucket = request.getfixturevalue("relay"), request.getfixturevalue("bucket")
        if not bucket.s3.is_minio:
            pytest.skip("needs a store with conditional writes")
    options, commit, winners = relay.options if where == "s3" else None, LocalSink.commit, set()
    first, second = (each | {"dest_options": options} for each in SCENES[scene])
    for step in itertools.count():
        name = f"{step}/m.safetensors" if "a file" in scene else str(step)
        dest = bucket.url(name) if where == "s3" else tmp_path / name
        cut_in = CutIn(step, lambda dest=dest: succeeds(repos["b"], dest, **second))
        if where == "s3":
            relay.intercept = lambda call, forward, cut_in=cut_in: (
                (call.method == "PUT" and cut_in()) or forward()
            )
        else:
            monkeypatch.setattr(LocalSink, "commit", lambda *given, cut_in=cut_in: cut_in() or commit(*given))
        first_succeeded = succeeds(repos["a"], dest, **first)
        if cut_in.succeeded is None:
            break
        assert first_succeeded != cut_in.succeeded, step
        winners.add(winner := "a" if first_succeeded else "b")
        result = ckptio.open(dest, storage_options=options)
        assert_same(result, MODELS[winner])
        assert "a file" in scene or result.config == {"model": winner}
        assert ckptio.verify(dest, deep=True, storage_options=options).ok, step
    if where == "s3":
        relay.intercept = behave
    assert step > 3 and "b" in winners


def test_two_streams_with_one_catalog_are_not_mixed(tmp_path):
    a, b = map(ckptio.Checkpoint, MODELS.values())

    def interrupted():
        for number, chunk in enumerate(a.chunks()):
            if number == 1:
                ckptio.write(b.chunks(), tmp_path, catalog=b, max_shard_size=1)
            yield chunk

    with pytest.raises(ckptio.PlanError, match="another conversion"):
        ckptio.write(interrupted(), tmp_path, catalog=a, max_shard_size=1)
    assert_same(ckptio.open(tmp_path), MODELS["b"])


def test_files_of_their_own_share_a_folder(repos, tmp_path, monkeypatch):
    commit = LocalSink.commit
    cut_in = CutIn(1, lambda: succeeds(repos["b"], tmp_path / "out/b.safetensors"))
    monkeypatch.setattr(LocalSink, "commit", lambda *given: cut_in() or commit(*given))
    assert succeeds(repos["a"], tmp_path / "out/a.safetensors") and cut_in.succeeded


@pytest.mark.parametrize("options", [{}, SHARDS], ids=["one file", "shards"])
def test_a_run_that_finishes_between_anothers_listing_and_its_look_at_the_claim_stands(
    repos, tmp_path, monkeypatch, options
):
    (dest := tmp_path / "out").joinpath(".ckptio").mkdir(parents=True)
    records = inspection._records

    def late(planned):
        monkeypatch.undo()
        assert succeeds(repos["b"], dest, **options)
        return records(planned)

    monkeypatch.setattr(inspection, "_records", late)
    assert not succeeds(repos["a"], dest, **SHARDS)
    assert_same(ckptio.open(dest), MODELS["b"])
    assert ckptio.verify(dest, deep=True).ok


def test_runs_that_start_together_never_both_succeed(repos, tmp_path):
    for round in range(30):
        dest, start, winners = tmp_path / str(round), threading.Barrier(2), []

        def run(name, dest=dest, start=start, winners=winners):
            start.wait()
            winners += [name] * succeeds(repos[name], dest, **SHARDS)

        threads = [threading.Thread(target=run, args=name) for name in MODELS]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        assert len(winners) <= 1
        for name in winners:
            assert_same(ckptio.open(dest), MODELS[name])
            assert ckptio.open(dest).config == {"model": name} and ckptio.verify(dest, deep=True).ok
