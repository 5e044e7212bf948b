"""Whatever error a user meets, its name is one to import from `ckptio` and to catch it by."""

import importlib
import pickle
import re
import traceback
from pathlib import Path

import pytest

import ckptio
from ckptio._core.errors import type_name


def subclasses(kind):
    return {kind}.union(*map(subclasses, kind.__subclasses__()))


def test_every_error_goes_by_a_public_name():
    top = Path(ckptio.__file__).parent
    for path in top.rglob("*.py"):
        # Other modules may need an extra that the light tests lack.
        if re.search(r"(?m)^class \w+\(.*(Error|NoWeights)\b", path.read_text("utf-8")):
            importlib.import_module(".".join(["ckptio", *path.relative_to(top).with_suffix("").parts]))
    kinds = {kind for kind in subclasses(ckptio.Error) if kind.__module__.startswith("ckptio")}
    assert len(kinds) > 20
    for kind in kinds:
        assert kind.__name__ in ckptio.__all__
        assert issubclass(kind, getattr(ckptio, kind.__name__))
        assert traceback.format_exception_only(kind("why")) == [f"ckptio.{kind.__name__}: why\n"]
        copy = pickle.loads(pickle.dumps(kind("why")))
        assert (type(copy), copy.args) == (kind, ("why",))


def test_an_empty_folder_is_a_format_error(tmp_path):
    with pytest.raises(ckptio.FormatError) as caught:
        ckptio.open(tmp_path)
    assert repr(caught.value).startswith("FormatError(")


def test_reports_keep_their_names_for_errors():
    class Mine(ckptio.StorageError):
        pass

    assert Mine.__name__ == "Mine"
    errors = ckptio.ArgumentError(), Mine(), KeyError()
    assert list(map(type_name, errors)) == ["PlanError", "StorageError", "KeyError"]
