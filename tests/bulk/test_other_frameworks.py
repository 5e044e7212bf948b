"""What folders of other frameworks' files come to, and what `--subtree auto` leaves of them."""

import json

import h5py
import numpy as np
import pytest
from safetensors.numpy import load_file, save

import ckptio
from ckptio._repo.classify import classify
from ckptio._repo.folder_map import Kind
from ckptio._storage.store import FileVersion, Listing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BUNDLE = "{0}.index {0}.data-00000-of-00001 {0}.meta".format
# The names in a folder: its kind, the file that opens, and the outputs of its loose jobs.
FOLDERS = {
    "config.json tf_model.h5 flax_model.msgpack model.onnx": (Kind.MODEL, "tf_model.h5", []),
    "config.json tf_model.h5.index.json tf_model-00001-of-00002.h5": (
        Kind.MODEL,
        "tf_model.h5.index.json",
        [],
    ),
    "config.json weights.pt tf_model.h5 m.nemo": (Kind.MODEL, "weights.pt", []),
    "config.json model.weights.h5": (Kind.MODEL, "model.weights.h5", []),
    "config.json model.weights.json model_00000.weights.h5": (Kind.MODEL, "model.weights.json", []),
    "config.json tf_model.h5 small.pt io.npz": (Kind.MODEL, "tf_model.h5", []),
    "config.json a.h5 b.h5": (Kind.AMBIGUOUS, None, ["a", "b"]),
    "README.md tf_model.h5": (Kind.NONE, "tf_model.h5", []),
    "voice.pth voice.index": (Kind.MODEL, "voice.pth", []),
    "x.pt x.msgpack y.msgpack z.h5": (Kind.LOOSE, "x.pt", ["x", "y"]),
    "checkpoint_1 checkpoint_2": (Kind.LOOSE, None, ["checkpoint_1", "checkpoint_2"]),
    "README.md config.json m.keras": (Kind.LOOSE, "m.keras", ["m"]),
    f"bert_config.json vocab.txt {BUNDLE('bert.ckpt')}": (Kind.MODEL, "bert.ckpt.index", []),
    f"checkpoint {BUNDLE('w')}": (Kind.LOOSE, "w.index", ["w"]),
    f"checkpoint {BUNDLE('ckpt-1')} {BUNDLE('ckpt-2')}": (Kind.LOOSE, None, ["ckpt-1", "ckpt-2"]),
    "saved_model.pb fingerprint.pb": (Kind.MODEL, None, []),
    "_METADATA manifest.ocdbt": (Kind.MODEL, None, []),
    "config.json class.weights.json": (Kind.NONE, None, []),
    "frozen.pb data.tar.gz": (Kind.NONE, None, []),
}


@pytest.mark.parametrize("names", FOLDERS)
def test_what_a_folder_is(names):
    found = classify(
        Listing({name: FileVersion(1 if "small" in name else 9, "") for name in names.split()}),
        lambda name: Listing(),
    )
    assert (found.kind, found.entry, list(found.loose.values())) == FOLDERS[names]


def write_h5(path, shapes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, shape in shapes.items():
            file[name] = np.ones(shape, "float32")
    return path


def test_a_lone_h5_is_listed_and_is_no_job_and_other_programs_files_fail_nothing(tmp_path):
    write_h5(tmp_path / "in/data/x.h5", {"w": (2,)})
    write_h5(tmp_path / "in/repo/model.weights.h5", {"w": (2,)})
    (tmp_path / "in/repo/config.json").write_text("{}")
    (tmp_path / "in/data/rows.msgpack").write_bytes(b"\x81\xa1a\1")
    (tmp_path / "in/data/empty.msgpack").write_bytes(b"")
    rows = ckptio.scan(tmp_path / "in").to_pylist()
    assert [(row["source"].rpartition("/")[2], row["format"], row["status"]) for row in rows] == [
        ("empty.msgpack", None, "broken"),
        ("rows.msgpack", None, "unsupported"),
        ("x.h5", "hdf5", "ok"),
        ("repo", "hdf5", "ok"),
    ]
    result = ckptio.bulk(tmp_path / "in", tmp_path / "out", workers=1)
    assert {job.source.rpartition("/")[2]: job.status for job in result.jobs} == {
        "empty.msgpack": "failed",
        "repo": "converted",
    }
    assert result.passed_over == [f"{tmp_path}/in/data/rows.msgpack"]
    assert list(load_file(tmp_path / "out/repo/model.safetensors")) == ["w"]


def test_copies_beside_a_model_are_left_out_and_a_search_index_is_not(tmp_path):
    copies = [
        "m.nemo",
        "model.tar.gz",
        "b.ckpt.index",
        "b.ckpt.data-00000-of-00001",
        "flax/flax_model.msgpack",
    ]
    for name in (*copies, "faiss.index", "class.weights.json", "config.json", "flax/config.json"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text("{}")
    (tmp_path / "in/model.safetensors").write_bytes(save({"w": np.ones(2)}))
    [job] = ckptio.bulk(tmp_path / "in", tmp_path / "out", workers=1).jobs
    assert sorted(job.left_out) == sorted([*copies[:-1], "flax/"])
    assert job.copied == ["class.weights.json", "config.json", "faiss.index"]


@pytest.mark.parametrize("name", ["features.h5", "log.msgpack", "checkpoint"])
def test_data_beside_a_config_does_not_hide_the_checkpoints_below(tmp_path, name):
    write_h5(tmp_path / "in/features.h5", {"x": (2,)}).rename(tmp_path / "in" / name)
    if name != "features.h5":
        (tmp_path / "in" / name).write_text("step 1")
    (tmp_path / "in/eval_config.json").write_text("{}")
    (tmp_path / "in/run").mkdir()
    (tmp_path / "in/run/best.safetensors").write_bytes(save({"w": np.ones(2)}))
    assert ckptio.bulk(tmp_path / "in", tmp_path / "out", workers=1).ok
    assert list(load_file(tmp_path / "out/run/best/model.safetensors")) == ["w"]


VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
KEPT = [
    *("layers/dense/vars/0", "layers/metrics/vars/0", "model_weights/metrics/metrics/kernel:0"),
    *("metrics/metrics/bias:0", "layers/adam/vars/0", f"optimizer/_trainable_variables/0{VALUE}"),
    *("optimizer.target.dense.kernel", "batch_stats.mean", "step"),
    *("params.camera_optimizer.pose", "params.opt_state.w", "0.mu.kernel", f"net/w{VALUE}"),
    *(
        "camera_optimizer/vars/0",
        "layers/norm/vars/1",
        "fc/kernel/mask",
        "fc/kernel/ExponentialMovingAverage",
    ),
]
DROPPED = [
    *("optimizer/vars/3", "optimizer_weights/Adam/dense/kernel/m:0", "metrics\\mean/vars/0"),
    *("metrics/mean/vars/1", f"keras_api/metrics/0/total{VALUE}", f"optimizer/iter{VALUE}"),
    *(f"model/w/.OPTIMIZER_SLOT/opt/m{VALUE}", "opt_state.0.mu.w", "state.param_states.w.v"),
    *(f"opt/_learning_rate{VALUE}", f"opt/_variables/2{VALUE}", "d_opt/vars/2", "1.0.mu.params.w"),
    *("opt_state.1.trace.params.w", "train/fc/w/Adam_1", "fc/w/adam_v", "beta1_power"),
]


def test_subtree_auto_leaves_out_slots_and_metrics_and_nothing_else(tmp_path):
    counts = ["global_step", f"opt/_iterations{VALUE}", "d_opt/vars/0", "1.0.count"]
    kept_counts = [f"net/iter{VALUE}", "layers/norm/vars/0"]
    with h5py.File(write_h5(tmp_path / "m.h5", dict.fromkeys([*KEPT, *DROPPED], ())), "a") as file:
        file.update(dict.fromkeys([*counts, *kept_counts], 7))
    assert set(ckptio.open(tmp_path / "m.h5").subtree("auto")) == {*KEPT, *kept_counts}
    [note] = ckptio.plan(tmp_path / "m.h5", tmp_path / "out", subtree="auto").notes
    assert set(note.subjects) == {*DROPPED, *counts}


@pytest.mark.parametrize(
    ("paths", "last"),
    [
        ("1/_CHECKPOINT_METADATA 1/a/_METADATA 12/_CHECKPOINT_METADATA 12/a/_METADATA", ["12/a"]),
        ("1/_CHECKPOINT_METADATA 1/_METADATA 12/_CHECKPOINT_METADATA 12/_METADATA", ["1", "12"]),
        (f"checkpoint {BUNDLE('net-7')} {BUNDLE('net-13')}", ["net-13.index"]),
        (f"checkpoint {BUNDLE('cp-0001.ckpt')} {BUNDLE('cp-0002.ckpt')}", ["cp-0002.ckpt.index"]),
        (f"checkpoint {BUNDLE('fold_1')} {BUNDLE('fold_2')}", ["fold_1.index", "fold_2.index"]),
    ],
)
def test_latest_knows_other_frameworks_steps(tmp_path, paths, last):
    for path in paths.split():
        (tmp_path / "in" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / path).touch()
    jobs = ckptio.bulk(tmp_path / "in", tmp_path / "out", latest=True, dry_run=True, workers=1).jobs
    assert sorted(job.source.removeprefix(f"{tmp_path}/in/") for job in jobs) == last


@pytest.mark.parametrize(
    ("sample", "kept", "whole"),
    [
        ("omlt_linear.keras", 4, 14),
        ("mtcnn_pnet/pnet-3000000", 18, 90),
        ("gesture_point_history.hdf5", 6, 19),
    ],
)
def test_subtree_auto_on_published_files(frameworks, sample, kept, whole):
    ckpt = ckptio.open(frameworks / "published" / sample)
    assert (len(ckpt.subtree("auto")), len(ckpt)) == (kept, whole)


def test_bulk_converts_every_sample_and_scan_lists_it(frameworks, tmp_path):
    result = ckptio.bulk(frameworks, tmp_path, workers=1, only=["*/repo", "*/repo/*", "published/*"])
    assert result.ok, [job.error for job in result.failed]
    scanned = {row["source"]: row["status"] for row in ckptio.scan(frameworks).to_pylist()}
    paths = [each["path"] for each in json.loads((frameworks / "manifest.json").read_text())]
    paths += [
        f"published/{name}" for name in json.loads((frameworks / "published/expected.json").read_text())
    ]
    jobs = {job.source for job in result.jobs}
    for path in (frameworks / path for path in paths):
        [source] = scanned.keys() & {str(path), str(path.parent)}
        assert scanned[source] == ("unread" if "gzip" in source else "ok")
        is_bare_hdf5 = path.suffix in (".h5", ".hdf5") and not path.with_name("config.json").exists()
        assert (source in jobs) != is_bare_hdf5, source
