import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from quantkit import QuantkitError
from quantkit.checkpoint.staging import staged
from tests.support import INDEX, contents


@pytest.fixture
def earlier(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / INDEX).write_text("old")
    return tmp_path / "out"


def publish(output, inputs=(), overwrite=True):
    with staged(output, inputs, overwrite, 10) as folder:
        (folder / INDEX).write_text("new")


def test_overwriting_must_be_asked_for(earlier):
    with pytest.raises(QuantkitError, match="pass --overwrite"):
        publish(earlier, overwrite=False)
    publish(earlier)
    assert contents(earlier) == {INDEX: b"new"}
    assert list(earlier.parent.iterdir()) == [earlier]


def test_an_interrupted_run_keeps_the_earlier_output(earlier):
    with pytest.raises(KeyboardInterrupt), staged(earlier, [], True, 10) as folder:
        (folder / INDEX).write_text("half")
        raise KeyboardInterrupt
    assert contents(earlier) == {INDEX: b"old"}
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_folder_of_other_things_is_never_replaced(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(QuantkitError, match="not empty"):
        publish(tmp_path)
    assert contents(tmp_path) == {"thesis.tex": b"mine"}


def test_a_source_behind_a_link_is_never_replaced(earlier, tmp_path):
    (tmp_path / "link").symlink_to(earlier / INDEX)
    with pytest.raises(QuantkitError, match="holds the source"):
        publish(earlier, [tmp_path / "link"])


def test_two_runs_cannot_share_an_output(tmp_path):
    with staged(tmp_path / "out", [], False, 10) as folder:
        (folder / INDEX).write_text("first")
        with pytest.raises(QuantkitError, match="another run"):
            publish(tmp_path / "out")
    assert contents(tmp_path / "out") == {INDEX: b"first"}


def test_a_full_disk_is_found_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=9))
    with pytest.raises(QuantkitError, match="make room"):
        publish(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_failed_rename_brings_the_earlier_output_back(earlier, monkeypatch):
    rename = Path.rename

    def refuse_the_new(self, target):
        if self.name == "new":
            raise OSError("refused")
        return rename(self, target)

    before = contents(earlier)
    monkeypatch.setattr(Path, "rename", refuse_the_new)
    with pytest.raises(QuantkitError, match="refused"):
        publish(earlier)
    assert contents(earlier) == before


def test_a_folder_that_appears_during_the_run_is_spared(tmp_path):
    output = tmp_path / "out"
    with pytest.raises(QuantkitError, match="not empty"), staged(output, [], True, 10):
        output.mkdir()
        (output / "thesis.tex").write_text("mine")
    assert contents(output) == {"thesis.tex": b"mine"}
