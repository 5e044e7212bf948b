"""The imports of what torch itself saves, against what its loaders say."""

import subprocess
import sys
from fractions import Fraction

import pytest
import torch
from torch.distributed.checkpoint._extension import ZStandard

import ckptio
from ckptio import _tables
from seeds import dcp, fsdp, pt2, torch_legacy
from support.zero_files import save_zero

pytestmark = pytest.mark.heavy


def test_the_table_has_what_the_installed_torch_allows():
    allowed = torch._weights_only_unpickler._get_allowed_globals()
    assert _tables.load("weights_only")["allowed"] == sorted(allowed), "run make tables"


def test_a_state_dict_that_takes_the_shortcut(tmp_path):
    dtypes = torch.float32, torch.bfloat16, torch.int64, torch.uint16
    state = {f"w{n}": torch.zeros(2, dtype=dtypes[n // 100]) for n in range(400)}
    torch.save(state, tmp_path / "clean.pt")
    torch.save(state | {"rate": Fraction(1, 3), "kind": torch.nn.ReLU}, tmp_path / "other.pt")
    code = (
        "import sys, torch; print(*sorted(torch.serialization.get_unsafe_globals_in_checkpoint(sys.argv[1])))"
    )
    unsafe = subprocess.check_output([sys.executable, "-c", code, tmp_path / "other.pt"], text=True).split()
    assert ckptio.verify(tmp_path / "other.pt").refused_imports == unsafe != []
    assert ckptio.verify(tmp_path / "clean.pt").refused_imports == []
    assert ckptio.open(tmp_path / "clean.pt").pickle_imports == [
        "collections.OrderedDict",
        "torch.BFloat16Storage",
        "torch.FloatStorage",
        "torch.LongStorage",
        "torch._utils._rebuild_tensor_v2",
        "torch._utils._rebuild_tensor_v3",
        "torch.storage.UntypedStorage",
        "torch.uint16",
    ]


def test_the_tar_of_the_first_releases(tmp_path):
    imports = ckptio.open(torch_legacy.save_tar(tmp_path / "m.pth")).pickle_imports
    assert imports == ["torch.FloatStorage", "torch.FloatTensor"]


def test_every_rank(tmp_path):
    states = [{"w": fsdp.dtensor(torch.ones(4, 2), n), "rate": Fraction(1, 3) if n else 1} for n in range(2)]
    fsdp.save_ranks(tmp_path / "fsdp", states)
    step = save_zero(tmp_path / "zero", {"w": torch.ones(4, 2)}, 2, 2)
    assert "fractions.Fraction" not in ckptio.open(step).pickle_imports
    (last,) = step.glob("*rank_1_*optim_states.pt")
    torch.save(torch.load(last, weights_only=False) | {"rate": Fraction(1, 3)}, last)
    for folder in (tmp_path / "fsdp", step):
        assert "fractions.Fraction" in ckptio.open(folder).pickle_imports


@pytest.mark.parametrize("options", [{}, {"_extensions": [ZStandard()]}])
@pytest.mark.parametrize("entry", ["", ".metadata"])
def test_a_distributed_checkpoint(tmp_path, options, entry):
    folder = dcp.save_alone(tmp_path / "dcp", {"w": torch.ones(2), "rate": Fraction(1, 3)}, **options)
    checkpoint = ckptio.open(folder / entry)
    assert "refuses: fractions.Fraction, " in str(checkpoint)
    assert "not read: the chunks listed in .metadata" in str(checkpoint)
    of_each = {"fractions.Fraction", "torch.FloatStorage", "torch.distributed.checkpoint.metadata.Metadata"}
    assert of_each < set(checkpoint.pickle_imports)
    assert of_each < set(ckptio.Checkpoint(dict(ckptio.open(folder / entry))).pickle_imports)
    for names in (checkpoint.pickle_imports, ckptio.verify(folder).refused_imports):
        assert not [name for name in names if "not read" in name]


@pytest.mark.parametrize("method", [0, 8], ids=["stored", "deflated"])
def test_the_sample_inputs_of_an_export(tmp_path, method):
    whole = pt2.save(tmp_path / "whole.pt2", pt2.Holder({"w": torch.ones(2)}))
    assert ckptio.verify(whole).refused_imports == []
    torch.save(Fraction(1, 3), tmp_path / "inputs.pt")
    inputs = (tmp_path / "inputs.pt").read_bytes()
    other = pt2.rezip(
        whole, tmp_path / "m.pt2", method, lambda name, data: inputs if "sample_in" in name else data
    )
    assert ckptio.open(other).pickle_imports == ["fractions.Fraction"]
