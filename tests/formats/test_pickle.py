"""Pickles that are built to run code, hang or exhaust memory, and the spellings of ordinary ones."""

import gc
import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile

import pytest
from hypothesis import given, settings, strategies as st

import ckptio

STORAGE = b"(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x01tQ"
REBUILD = b"ctorch._utils\n_rebuild_tensor_v2\n"


def tensor(shape=b")", strides=b")"):
    return REBUILD + b"(" + STORAGE + b"K\0" + shape + strides + b"\x89NtR"


def text(length):
    return b"X" + struct.pack("<I", length) + b"a" * length


def long(value):
    return b"\x8a\x10" + value.to_bytes(16, "little")


def zipped(path, code):
    """A checkpoint with this pickle, and one storage of one float if it names that."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", code)
        if b"Storage\nU\x010" in code:
            archive.writestr("archive/data/0", struct.pack("<f", 1.5))
    return path


DOUBLED = b"2\x86"  # x becomes (x, x)
ARRAY = (
    b"cnumpy._core.numeric\n_frombuffer\nq\x000c_codecs\nencode\nq\x010%bq\x020"
    b"cnumpy\ndtype\nU\x02u1\x85R(K\x03U\x01|tbq\x030"
) % text(1 << 20)

# Each gives the error, or else the tensor count, and words from the message.
TRAPS = {
    "huge memo index": (b"Nr\0\0\0\x02.", "FormatError", "damaged"),
    "huge length": (b"\x8e" + struct.pack("<Q", 1 << 40) + b".", "FormatError", "no end"),
    "deep tuple as a key": (b"})" + b"\x85" * 1_000_000 + b"Ns.", "LimitError", "max_depth"),
    "shared tuples as a key": (b"})" + DOUBLED * 60 + b"Ns.", "LimitError", "max_pickle_nodes"),
    "shared tuples in a set": (b"\x8f()" + DOUBLED * 60 + b"\x90.", "LimitError", "max_pickle_nodes"),
    "shared tuples of a tensor": (tensor() + DOUBLED * 60 + b".", "LimitError", "max_pickle_nodes"),
    "colliding keys": (b"}(%bu." % b"".join(long(n * (2**61 - 1)) + b"N" for n in range(100_000)), 0, ""),
    "one key repeated": (b"}(" + b"U\x01aN" * 100_000 + b"u.", 0, ""),
    "deep tuple": (b")" + b"\x85" * 1_000_000 + b".", "LimitError", "max_depth"),
    "deep dict": (b"}N" * 500_000 + b"N" + b"s" * 500_000 + b".", "LimitError", "max_depth"),
    "deep calls": (b"ca\nb\n" + b")R" * 1_000_000 + b".", "LimitError", "max_depth"),
    "deep persistent ids": (b"N" + b"Q" * 1_000_000 + b".", 0, ""),
    "depth hidden by sharing": (
        b"((NNNNNNNNNt" + (b"2" + b"\x85" * 60) * 50 + b"t.",
        "LimitError",
        "max_depth",
    ),
    "empty sets": (b"(" + b"\x8f" * 1_000_000 + b".", 0, ""),
    "marks": (b"(" * 1_000_000 + b"N.", 0, ""),
    "shared text": (b"(" + text(1 << 20) + b"2" * 100_000 + b"l.", "LimitError", "max_pickle_nodes"),
    "shared array data": (
        ARRAY + b"(%bl." % (b"h\0(h\1h\2U\6latin1\x86Rh\3J\0\0\x10\0\x85U\1CtR" * 5000),
        5000,
        "",
    ),
    "huge integer": (b"\x8b" + struct.pack("<I", 1 << 20) + b"\x7f" * (1 << 20) + b".", 0, ""),
    "huge decimal": (b"L" + b"9" * 1_000_000 + b"\n.", "FormatError", "damaged"),
    "huge rank": (tensor(b"(" + b"K\1" * 100_000 + b"t") + b".", "LimitError", "max_rank"),
    "huge shape": (tensor(long(1 << 62) + DOUBLED, b"K\0K\0\x86") + b".", "FormatError", "impossibly large"),
    "long name": (b"}" + text(70_000) + tensor() + b"s.", "LimitError", "max_name_bytes"),
    "parameter that is its own data": (
        b"ctorch.nn.parameter\nParameter\n)R2\x85b.",
        "LimitError",
        "max_depth",
    ),
    "build on a function": (b"cos\nsystem\n}b.", "FormatError", "damaged"),
    "data out of band": (b"\x97.", "UnsupportedError", "out of band"),
}

CAPPED = """
import json, resource, sys
import ckptio

ckptio.open(sys.argv[1])
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (200 << 20),) * 2)
for path in sys.argv[2:]:
    used = resource.getrusage(resource.RUSAGE_SELF)
    resource.setrlimit(resource.RLIMIT_CPU, (int(used.ru_utime + used.ru_stime) + 20, resource.RLIM_INFINITY))
    try:
        outcome = len(ckptio.open(path)), ""
    except ckptio.Error as error:
        public = [kind.__name__ for kind in type(error).__mro__ if hasattr(ckptio, kind.__name__)]
        outcome = public[0], str(error)
    print(json.dumps(outcome), flush=True)
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """What each trap does to a process that has 200 MiB and 20 seconds of CPU for it."""
    folder = tmp_path_factory.mktemp("traps")
    codes = [tensor() + b".", *(code for code, _, _ in TRAPS.values())]
    paths = [zipped(folder / f"{n}.pt", code) for n, code in enumerate(codes)]
    run = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    died = (f"died with status {run.returncode}", run.stderr)
    return dict.fromkeys(TRAPS, died) | dict(zip(TRAPS, map(json.loads, run.stdout.splitlines())))


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@pytest.mark.parametrize("trap", TRAPS)
def test_a_trap_neither_hangs_nor_exhausts_memory(outcomes, trap):
    _, expected, words = TRAPS[trap]
    outcome, message = outcomes[trap]
    assert outcome == expected, message
    assert words in message


def test_nothing_that_a_file_names_is_imported_or_called(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    code = b"(" + pickle.dumps(Payload(), 1)[:-1] + b"cplanted\nthing\nl."
    checkpoint = ckptio.open(zipped(tmp_path / "bad.pt", code))
    call = {"__class__": f"{os.mkdir.__module__}.mkdir", "0": str(tmp_path / "called")}
    assert checkpoint.metadata == {"value": [call, "planted.thing"]}
    assert not (tmp_path / "called").exists()


def test_a_cycle_is_walked_once(tmp_path):
    code = b"}q\0(U\x01w" + tensor() + b"U\x04selfh\0u."
    checkpoint = ckptio.open(zipped(tmp_path / "cycle.pt", code))
    assert (list(checkpoint), checkpoint.metadata) == (["w"], {"self": "<cycle>"})


def test_a_group_of_tensors_that_recurs_is_listed_each_time(tmp_path):
    code = b"(" + tensor() * 10 + b"l" + DOUBLED * 2 + b"."
    names = [f"{a}.{b}.{c}" for a in range(2) for b in range(2) for c in range(10)]
    assert list(ckptio.open(zipped(tmp_path / "shared.pt", code))) == names


def test_an_unknown_way_to_make_a_tensor_is_reported(tmp_path):
    code = (
        b"}(U\x03newctorch._utils\n_rebuild_future\n)R"
        + (b"U\x05class" + tensor().replace(b"Float", b"Future"))
        + (b"U\x06customcmine\nunpack\n" + tensor() + b"\x85Ru.")
    )
    checkpoint = ckptio.open(zipped(tmp_path / "new.pt", code))
    assert list(checkpoint) == ["custom.0"]
    assert "_rebuild_future" in checkpoint.skipped["new"]
    assert "FutureStorage" in checkpoint.skipped["class"]


def test_four_bytes_that_stand_for_terabytes_list_but_are_not_read(tmp_path):
    checkpoint = ckptio.open(zipped(tmp_path / "wide.pt", tensor(long(1 << 40) + b"\x85", b"K\0\x85") + b"."))
    assert checkpoint["tensor"].nbytes == 4 << 40
    assert checkpoint["tensor"][-2:].to_numpy().tolist() == [1.5, 1.5]
    with pytest.raises(ckptio.LimitError):
        checkpoint.to_numpy()


@pytest.mark.parametrize(
    "setting",
    [
        "max_pickle_bytes",
        "max_pickle_opcodes",
        "max_pickle_memory",
        "max_pickle_nodes",
        "max_depth",
        "max_rank",
        "max_name_bytes",
        "max_file_tensors",
        "max_zip_members",
        "max_header_bytes",
    ],
)
def test_each_limit_is_enforced_and_named(tmp_path, setting):
    matrix = tensor(b"K\1K\1\x86", b"K\1K\1\x86")
    path = zipped(tmp_path / "two.pt", b"(" + matrix + matrix + b"l\x85.")
    assert list(ckptio.open(path)) == ["0.0", "0.1"]
    with pytest.raises(ckptio.LimitError, match=setting):
        ckptio.open(path, limits=ckptio.Limits(**{setting: 1}))
    assert gc.isenabled()


def test_nesting_past_the_stack_is_an_error_whatever_the_limit(tmp_path):
    path = zipped(tmp_path / "deep.pt", b")" + b"\x85" * 100_000 + b".")
    with pytest.raises(ckptio.LimitError, match="recursion"):
        ckptio.open(path, limits=ckptio.Limits(max_depth=10**9))


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(1 << 63), (1 << 64) - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(), inner, max_size=5),
    max_leaves=20,
)


@settings(max_examples=200)
@given(value=JSON, protocol=st.integers(0, 5))
def test_plain_values_read_as_python_wrote_them(tmp_path_factory, value, protocol):
    root = {"first": value, "again": value}
    path = zipped(tmp_path_factory.getbasetemp() / "plain.pt", pickle.dumps(root, protocol))
    assert json.dumps(ckptio.open(path).metadata) == json.dumps(root)


@pytest.mark.parametrize(
    ("code", "value"),
    [
        (b"S'a\\n\\xc3\\xa9\\\\'\n", "a\né\\"),
        (b"T\x02\0\0\0\xc3\xa9", "é"),
        (b"Nq\x010K\x05q\x01h\x01", 5),
        (b"K\1(K\2K\x031", 1),
        (b"(K\1iold\nThing\n", {"__class__": "old.Thing", "0": 1}),
        (b"(cold\nThing\nK\1o", {"__class__": "old.Thing", "0": 1}),
        (b"ccollections\nOrderedDict\n]](U\1aK\1ea\x85R", {"a": 1}),
    ],
)
def test_spellings_that_only_python_2_wrote(tmp_path, code, value):
    assert ckptio.open(zipped(tmp_path / "old.pt", code + b"\x85.")).metadata == {"value": [value]}
