"""Archives from torch.export, with torch.export.load as the oracle."""

import json
import zipfile

import pytest
import torch
from torch.export.pt2_archive._package import package_pt2

import ckptio
from seeds.pt2 import Holder, rezip, save
from support.values import assert_same

DTYPES = """uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128 bool bfloat16 uint16
    uint32 uint64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu""".split()  # noqa: SIM905


def oracle(path):
    program = torch.export.load(path)
    return program.state_dict | program.constants


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    w = torch.arange(200_000.0).reshape(400, 500)
    tensors = {"w": w, "tied": w, "turned": w.T, "part": w[3:9, 1::2], "constant": torch.arange(3)}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3)}
    tensors |= {f"as_{name}": torch.arange(1, 5).to(getattr(torch, name)) for name in DTYPES}
    module = Holder(tensors, ("constant",))
    module.linear = torch.nn.Linear(3, 2)
    return save(tmp_path_factory.mktemp("pt2") / "m.pt2", module)


def with_config(archive, to, change):
    def edit(name, data):
        if name.endswith("weights_config.json"):
            change((document := json.loads(data))["config"]["w"])
            return json.dumps(document)
        return data

    return rezip(archive, to, edit=edit)


def test_every_dtype_views_ties_and_constants(archive):
    for url in archive, archive.parent:
        checkpoint = ckptio.open(url)
        assert checkpoint.format == "pt2"
        assert_same(checkpoint, oracle(archive))


def test_listing_over_http_takes_few_requests(archive, tmp_path, web):
    (tmp_path / "m.pt2").write_bytes(archive.read_bytes())
    checkpoint = ckptio.open(web.url("m.pt2"))
    assert len(web.log) == 2
    assert_same(checkpoint, oracle(archive))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_another_program_zipped(archive, tmp_path, web, method):
    for url in rezip(archive, tmp_path / "m.pt2", method), web.url("m.pt2"):
        assert_same(ckptio.open(url), oracle(archive))


def test_several_models_are_named_apart(tmp_path):
    tensors = {"a.w": torch.ones(2), "b.w": torch.zeros(3)}
    programs = {n[0]: torch.export.export(Holder({"w": t}), (torch.ones(2),)) for n, t in tensors.items()}
    package_pt2(str(tmp_path / "m.pt2"), exported_programs=programs)
    assert_same(ckptio.open(tmp_path / "m.pt2"), tensors)


def test_what_has_no_plain_data_is_skipped(archive, tmp_path):
    pickled = with_config(archive, tmp_path / "a.pt2", lambda w: w.update(use_pickle=True))
    assert "pickle" in ckptio.open(pickled).skipped["w"]
    hollow = rezip(archive, tmp_path / "b.pt2", edit=lambda name, data: data if len(data) < 800_000 else b"")
    assert "no data" in ckptio.open(hollow).skipped["w"]


DAMAGE = {
    "outside its storage": lambda w: w["tensor_meta"].update(storage_offset={"as_int": 1}),
    "damaged shape": lambda w: w["tensor_meta"].update(strides=[{"as_int": -1}, {"as_int": 1}]),
    "lacks '../x'": lambda w: w.update(path_name="../x"),
    "weights_config.json.*damaged": lambda w: w["tensor_meta"].update(sizes=[{"as_expr": "s0"}]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(archive, tmp_path, message):
    with pytest.raises(ckptio.FormatError, match=message):
        ckptio.open(with_config(archive, tmp_path / "m.pt2", DAMAGE[message]))


def test_an_archive_with_no_list_of_weights_says_so(archive, tmp_path):
    path = rezip(archive, tmp_path / "m.pt2", edit=lambda name, data: None if "_config" in name else data)
    with pytest.raises(ckptio.UnsupportedError, match="no list of weights"):
        ckptio.open(path)


@pytest.mark.parametrize(
    "name", [b"weights/model_weights_config.json", b"constants/model_constants_config.json"]
)
def test_no_damage_to_a_lists_name_hides_its_tensors(archive, tmp_path, name):
    sound, path = archive.read_bytes(), tmp_path / "m.pt2"
    for at in range(start := sound.rindex(name), start + len(name)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        with pytest.raises(ckptio.FormatError, match="damaged"):
            ckptio.open(path)
