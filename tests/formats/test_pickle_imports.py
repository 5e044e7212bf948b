"""Every global that a pickle names is listed, and no pickle passes for harmless without having been read."""

import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptio

CALL = b"cos\ngetcwd\n)R"
EMPTY = b"\x80\x02}."


def short(text):
    return b"\x8c" + bytes([len(text)]) + text


def given_to(loader, code):
    return b"c%b\nB%b%b\x85R" % (loader, struct.pack("<I", len(code)), code)


def zipped(path, code, **others):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {"data.pkl": code, **others}.items():
            archive.writestr(f"archive/{name}", data)
    return path


def with_tensor(path, name="w", code=CALL + b"0"):
    """A file with one tensor, and `code` before it."""
    storage = b"(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x01tQ"
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(%bK\0))\x89NtR" % storage
    state = b"}U%b%b%bs." % (bytes([len(name)]), name.encode(), tensor)
    return zipped(path, b"\x80\x02" + code + state, **{"data/0": struct.pack("<f", 1.5)})


OF_A_TENSOR = ["torch.FloatStorage", "torch._utils._rebuild_tensor_v2"]
DROPPED = {
    "GLOBAL": (CALL, ["os.getcwd"]),
    "never called": (b"cos\ngetcwd\n", ["os.getcwd"]),
    "STACK_GLOBAL": (short(b"os") + short(b"getcwd") + b"\x93)R", ["os.getcwd"]),
    "from the memo": (short(b"os") + b"\x940" + short(b"x") + b"0h\0" + short(b"sep") + b"\x93", ["os.sep"]),
    "in escapes": (b"S'\\157\\x73'\nVs\\u0065p\n\x93", ["os.sep"]),
    "INST": (b"(ios\ngetcwd\n", ["os.getcwd"]),
    "OBJ": (b"(cos\ngetcwd\no", ["os.getcwd"]),
    "Python 2": (b"c__builtin__\nset\n", ["builtins.set"]),
    "EXT1": (b"\x82\xf0", ["<extension code 240>"]),
    "EXT2": (b"\x83\0\1", ["<extension code 256>"]),
    "EXT4": (b"\x84\0\0\1\0)R", ["<extension code 65536>"]),
    "nested twice": (
        given_to(b"pickle\nloads", given_to(b"_pickle\nloads", CALL + b".") + b"."),
        ["_pickle.loads", "os.getcwd", "pickle.loads"],
    ),
    "nested in Python's own": (given_to(b"pickle\n_loads", CALL + b"."), ["os.getcwd", "pickle._loads"]),
    "an unpickler": (
        b"cpickle\nUnpickler\n",
        ["<not read: what pickle.Unpickler is given>", "pickle.Unpickler"],
    ),
    "from a file": (b"ctorch\nload\n", ["<not read: what torch.load is given>", "torch.load"]),
    "in a storage": (
        given_to(b"torch.storage\n_load_from_bytes", b"N." * 4 + CALL + b"."),
        ["os.getcwd", "torch.storage._load_from_bytes"],
    ),
    "nested and computed": (
        b"cpickle\nloads\n" + CALL + b"\x85R",
        ["<not read: what pickle.loads is given>", "os.getcwd", "pickle.loads"],
    ),
    "nested and handed on": (b"cpickle\nloads\n", ["<not read: what pickle.loads is given>", "pickle.loads"]),
}


@pytest.mark.parametrize("how", DROPPED)
def test_an_import_is_listed_though_its_result_is_dropped(tmp_path, how):
    code, expected = DROPPED[how]
    checkpoint = ckptio.open(with_tensor(tmp_path / "m.pt", code=code + b"0"))
    assert checkpoint.pickle_imports == sorted(expected + OF_A_TENSOR)
    assert checkpoint["w"].item() == 1.5


def frame(code):
    return b"\x95" + struct.pack("<Q", len(code)) + code


@pytest.mark.parametrize(
    "code",
    [
        short(b"os") + b"q\1" + short(b"collections") + b"\x94h\1" + short(b"OrderedDict") + b"\x93.",
        frame(b"\x8c\x04ab") + b"cd.",
        frame(b"N0\x95\x08\0\0\0\0\0\0\0N0") + b"N0N0N.",
        frame(b"N.N0") + b"N.",
    ],
    ids=["gap in the memo", "past its frame", "frame in a frame", "end inside a frame"],
)
def test_a_pickle_that_python_might_read_otherwise_is_refused(tmp_path, code):
    with pytest.raises(ckptio.FormatError, match="pickle is damaged"):
        ckptio.open(zipped(tmp_path / "m.pt", b"\x80\x04" + code))


@pytest.mark.parametrize("protocol", range(2, 6))
def test_what_python_imports_is_what_is_listed(tmp_path, protocol):
    value = {"w": np.ones(100_000), "names": [f"n{n}" for n in range(30_000)], "more": [{1}, range(2), 1j]}
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(value, protocol))
    imported = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            imported.add(f"{module.replace('__builtin__', 'builtins')}.{name}")
            return super().find_class(module, name)

    with (tmp_path / "m.pkl").open("rb") as file:
        Watching(file).load()
    assert ckptio.open(tmp_path / "m.pkl").pickle_imports == sorted(imported)


def test_the_other_pickles_of_a_zip(tmp_path):
    others = {"DATA.PKL": CALL + b".", "extra/notes.pkl": b"not a pickle"}
    assert ckptio.open(zipped(tmp_path / "m.pt", EMPTY, **others)).pickle_imports == [
        "<not read: archive/extra/notes.pkl in m.pt>",
        "os.getcwd",
    ]


@pytest.mark.parametrize("place", range(5))
def test_each_pickle_of_a_legacy_file(tmp_path, place):
    pickles = [pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}, {}, [])]
    pickles[place] = pickles[place][:-1] + CALL + b"0."
    (tmp_path / "m.pt").write_bytes(b"".join(pickles))
    assert ckptio.open(tmp_path / "m.pt").pickle_imports == ["os.getcwd"]


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", [object, [("Offset", "i4"), ("what", "O")]])
def test_arrays_of_objects(tmp_path, save, dtype):
    array = np.zeros(1, dtype)
    (array["what"] if array.dtype.names else array)[0] = range(3)
    with (tmp_path / "m").open("wb") as file:
        save(file, array)
    checkpoint = ckptio.open(tmp_path / "m")
    assert "refuses: builtins.range, " in str(checkpoint)
    assert {"builtins.range", "numpy.ndarray"} < set(checkpoint.pickle_imports)


def test_files_without_pickles_import_nothing(tmp_path):
    np.savez(tmp_path / "m.npz", w=np.ones(2), records=np.zeros(1, [("Offset", "i4")]), text=np.array(["O"]))
    save_file({"w": np.ones(2)}, tmp_path / "m.safetensors")
    for name in ("m.npz", "m.safetensors"):
        assert ckptio.open(tmp_path / name).pickle_imports == []
        assert "\npickle" not in str(ckptio.open(tmp_path / name))


def test_a_view_leaves_a_long_pickle_unread_and_says_so(tmp_path, web):
    np.savez(tmp_path / "m.npz", w=np.ones(2), long=np.array([bytes(3 << 20), range(3)], object))
    checkpoint = ckptio.open(web.url("m.npz"))
    opened, copy = checkpoint.traffic, pickle.loads(pickle.dumps(checkpoint))
    assert "pickles that were not read: the array 'long' in m.npz" in str(checkpoint)
    assert checkpoint.traffic == opened
    assert copy.pickle_imports == ["<not read: the array 'long' in m.npz>"]
    assert "builtins.range" in checkpoint.pickle_imports
    assert "builtins.range" in ckptio.verify(tmp_path / "m.npz").refused_imports
    (closed := ckptio.open(web.url("m.npz"))).close()
    with pytest.raises(ckptio.StorageError, match="closed"):
        _ = closed.pickle_imports


@pytest.fixture
def repo(tmp_path):
    """Only its second shard has the call."""
    folder, names = tmp_path / "repos/model", [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    folder.mkdir(parents=True)
    with_tensor(folder / names[0], "a", b"")
    with_tensor(folder / names[1], "b")
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": dict(zip("ab", names))}))
    return folder


def test_no_edit_drops_an_import(repo, tmp_path):
    save_file({"a": np.ones((), "float32"), "b": np.ones((), "float32")}, tmp_path / "clean.safetensors")
    checkpoint, clean = ckptio.open(repo), ckptio.open(tmp_path / "clean.safetensors")
    for edited in (
        checkpoint,
        checkpoint.select("a").cast("float16").rename({"a": "c"}),
        checkpoint.replace({"c": np.ones(1)}),
        clean - checkpoint,
        ckptio.average([clean, checkpoint]),
        clean.replace({"b": checkpoint["b"]}),
        ckptio.Checkpoint({"b": checkpoint["b"] * 2}),
        pickle.loads(pickle.dumps(checkpoint)),
    ):
        assert edited.pickle_imports == ["os.getcwd", *OF_A_TENSOR]


def test_the_components_of_a_pipeline(tmp_path):
    index = {"_class_name": "P", "unet": ["diffusers", "U"], "vae": ["diffusers", "V"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    for name, code in [("unet", b""), ("vae", CALL + b"0")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
        with_tensor(tmp_path / name / "diffusion_pytorch_model.bin", code=code)
    assert ckptio.open(tmp_path).pickle_imports == ["os.getcwd", *OF_A_TENSOR]


def test_every_display_shows_what_torch_would_refuse(repo, cli):
    words = "pickle imports that weights_only=True refuses: os.getcwd"
    checkpoint = ckptio.open(repo)
    commands = [
        ["ls", repo],
        ["ls", "--tree", repo],
        ["verify", repo],
        ["scan", repo.parent],
        ["verify", repo.parent],
    ]
    for shown in (str(checkpoint), checkpoint._repr_html_(), *(cli(*each).stdout for each in commands)):
        assert words in shown
        assert "FloatStorage" not in shown
    for command in ("ls", "verify"):
        assert json.loads(cli(command, "--json", repo).stdout)["refused_imports"] == ["os.getcwd"]


def test_a_scan_says_which_pickles_it_did_not_read(repo):
    with_tensor(repo / "training_args.bin")
    zipped(repo.parent / "broken.pt", b"\x80\x02" + CALL + b"\xff")
    with_tensor(repo.parent / "clean.pt", code=b"")
    assert ckptio.scan(repo.parent)["refused_imports"].to_pylist() == [
        ["<not read: broken.pt>"],
        [],
        ["os.getcwd", "<not read: training_args.bin>"],
    ]


def test_a_name_stays_text(tmp_path):
    checkpoint = ckptio.open(with_tensor(tmp_path / "m.pt", code=b"c<b>\x1b\n\xed\xa0\x80\n0"))
    assert "&lt;b&gt;\\x1b" in checkpoint._repr_html_()
    assert "<b>\\x1b.\\ud800" in str(checkpoint)
