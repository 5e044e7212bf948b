"""Sources with broken links and locked folders, and destinations that held another repo."""

import os

import pytest
from safetensors.numpy import save_file

import ckptio
from support.jobs import find
from support.values import files_in, random_arrays


def repo(folder, *small, seed=0):
    for name in ("config.json", *small):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'{{"seed": {seed}}}')
    save_file(random_arrays(seed=seed), folder / "model.safetensors")
    return folder


@pytest.fixture
def locked(monkeypatch):
    """Permissions do not bind root, so the refusal is simulated."""
    scandir = os.scandir

    def refusing(path):
        if os.path.basename(path) in ("locked", "lost+found"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)


@pytest.mark.parametrize("interrupted", [False, True])
def test_overwriting_removes_the_old_repos_small_files(tmp_path, interrupted):
    old = repo(tmp_path / "old", "special_tokens_map.json", "1_Pooling/config.json")
    new, out = repo(tmp_path / "new", "tokenizer.json", seed=1), tmp_path / "out"
    ckptio.convert(old, out)
    if interrupted:
        with pytest.raises(ZeroDivisionError):
            ckptio.convert(new, out, overwrite=True, progress=lambda done, total: done and 1 / 0)
    assert not ckptio.convert(new, out, overwrite=True).warnings
    ckptio.convert(new, tmp_path / "clean")
    assert files_in(out) == files_in(tmp_path / "clean")


def test_overwriting_keeps_what_somebody_edited_and_says_so(tmp_path):
    out = tmp_path / "out"
    ckptio.convert(repo(tmp_path / "old", "generation_config.json"), out)
    (out / "generation_config.json").write_text("mine")
    with pytest.warns(UserWarning, match="kept 'generation_config.json'"):
        ckptio.convert(repo(tmp_path / "new", seed=1), out, overwrite=True)
    assert (out / "generation_config.json").read_text() == "mine"


def test_new_weights_alone_leave_the_config(tmp_path):
    ckptio.convert(repo(tmp_path / "old"), tmp_path / "out")
    ckptio.convert(repo(tmp_path / "new", seed=1) / "model.safetensors", tmp_path / "out", overwrite=True)
    assert (tmp_path / "out/config.json").read_text() == '{"seed": 0}'


def test_what_cannot_be_carried_over_is_named(tmp_path, locked):
    source = repo(tmp_path / "source", "locked/notes.txt")
    (source / "tokenizer.json").symlink_to(tmp_path / "gone")
    with pytest.warns(UserWarning, match="left out 'tokenizer.json', 'locked/'"):
        report = ckptio.convert(source, tmp_path / "out", allow="unreadable-file")
    assert report.copied == ["config.json"]


def test_weights_that_are_a_broken_link_are_named(tmp_path):
    (tmp_path / "model.safetensors").symlink_to(tmp_path / "gone")
    with pytest.raises(ckptio.StorageError, match=r"model\.safetensors: it is a broken link, to .*gone"):
        ckptio.open(tmp_path)


def test_bulk_makes_jobs_of_locked_folders_and_broken_links(tmp_path, locked):
    raw = tmp_path / "raw"
    repo(raw / "good", "locked/notes.txt")
    for name in ("locked", "lost+found", "moved"):
        (raw / name).mkdir()
    (raw / "moved/model.safetensors").symlink_to(tmp_path / "gone")
    found = find(raw, tmp_path / "out")
    assert [os.path.basename(source) for source, _ in found.jobs] == ["good", "locked", "moved"]
