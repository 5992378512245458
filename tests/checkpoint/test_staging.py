import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.checkpoint import staging
from quantkit.checkpoint.staging import staged
from tests.support import INDEX, contents, plain_source, tiny_model


@pytest.fixture
def earlier(tmp_path):
    publish(tmp_path / "out", text="old")
    return tmp_path / "out"


def publish(output, inputs=(), overwrite=True, text="new", others=()):
    with staged(output, inputs, overwrite, 10) as folder:
        for name in ("a.json", *others):
            (folder / name).write_text(text)


def test_overwriting_must_be_asked_for(earlier):
    with pytest.raises(QuantkitError, match="pass --overwrite"):
        publish(earlier, overwrite=False)
    publish(earlier)
    assert (earlier / "a.json").read_text() == "new"
    assert list(earlier.parent.iterdir()) == [earlier]


def test_an_interrupted_run_keeps_the_earlier_output(earlier):
    with pytest.raises(KeyboardInterrupt), staged(earlier, [], True, 10) as folder:
        (folder / "a.json").write_text("half")
        raise KeyboardInterrupt
    assert (earlier / "a.json").read_text() == "old"
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_folder_of_other_things_is_never_replaced(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(QuantkitError, match="not empty"):
        publish(tmp_path)
    assert contents(tmp_path) == {"thesis.tex": b"mine"}


def test_a_source_behind_a_link_is_never_replaced(earlier, tmp_path):
    (tmp_path / "link").symlink_to(earlier / "a.json")
    with pytest.raises(QuantkitError, match="holds the source"):
        publish(earlier, [tmp_path / "link"])


def test_two_runs_cannot_share_an_output(tmp_path):
    with staged(tmp_path / "out", [], False, 10) as folder:
        (folder / "a.json").write_text("first")
        with pytest.raises(QuantkitError, match="another run"):
            publish(tmp_path / "out")
    assert (tmp_path / "out" / "a.json").read_text() == "first"


def test_a_full_disk_is_found_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=9))
    with pytest.raises(QuantkitError, match="make room"):
        publish(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_failed_rename_brings_the_earlier_output_back(earlier, monkeypatch):
    rename = Path.rename

    def refuse_the_new(self, target):
        if Path(target).is_relative_to(earlier):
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


def test_only_what_quantkit_wrote_is_replaced(tmp_path):
    publish(output := tmp_path / "out", text="old", others=["stale.txt", "README.md", "b.json"])
    (output / "runs" / "empty").mkdir(parents=True)
    mine = ["runs/loss.csv", ".gitattributes", "README.md", "b.json", "c.json"]
    for name in mine:
        (output / name).write_text("mine")
    with pytest.warns(UserWarning, match="yours"):
        publish(output, others=["README.md", "b.json", "c.json"])
    found = {str(p.relative_to(output)): p.read_text() for p in output.rglob("*") if p.is_file()}
    del found[".quantkit.json"]
    kept = dict.fromkeys([*mine[:3], "b.json.old", "c.json.old"], "mine")
    assert found == kept | dict.fromkeys(["a.json", "b.json", "c.json"], "new")
    assert (output / "runs" / "empty").is_dir()


def test_users_files_outlast_a_stop_in_the_middle_of_publishing(earlier, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    (earlier / "results.csv").write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(staging, "_move_in", stop)
        publish(earlier)
    publish(earlier)
    assert (earlier / "results.csv").read_text() == "mine"


@pytest.mark.parametrize("shard_size", ["100KB", "1GB"])
def test_a_model_that_another_tool_saved_is_never_replaced(tmp_path, shard_size):
    quantkit.quantize_checkpoint(plain_source(tmp_path / "source"), ours := tmp_path / "ours")
    for _ in range(2):
        quantkit.convert(ours, tuned := tmp_path / "tuned", overwrite=True)
    for folder in (tuned, tmp_path / "original"):
        tiny_model("llama").save_pretrained(folder, max_shard_size=shard_size)
        before = contents(folder)
        with pytest.raises(QuantkitError, match="only what quantkit wrote"):
            quantkit.convert(ours, folder, overwrite=True)
        assert contents(folder) == before


@pytest.mark.filterwarnings("error")
def test_a_checkpoint_whose_index_is_damaged_is_still_ours(tmp_path):
    source, output = plain_source(tmp_path / "source"), tmp_path / "out"
    quantkit.quantize_checkpoint(source, output)
    before = contents(output)
    (output / INDEX).write_text("{")
    quantkit.quantize_checkpoint(source, output, overwrite=True)
    assert contents(output) == before


def test_the_working_directory_can_be_the_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish(Path(), text="old")
    publish(Path())
    assert Path("a.json").read_text() == "new"


def test_a_folder_from_elsewhere_cannot_move_files_through_a_link(earlier, tmp_path):
    (private := tmp_path / "private").mkdir()
    (private / "key").write_text("mine")
    (earlier / "inside").symlink_to(private)
    (entering := earlier / ".quantkit-incoming" / "entering" / "inside").mkdir(parents=True)
    (entering / "key").write_text("theirs")
    with pytest.warns(UserWarning, match="yours"):
        staging.finish_publishing(earlier)
    (earlier / ".quantkit-incoming").mkdir()
    (earlier / ".quantkit-incoming" / "entering").symlink_to(private)
    with pytest.raises(QuantkitError, match="holds a link"):
        staging.finish_publishing(earlier)
    assert contents(private) == {"key": b"mine"}


def test_scratch_of_a_killed_run_is_cleared_and_that_of_a_live_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with staging.scratch_folder() as live:
        dead = shutil.copytree(live.parent, tmp_path / "quantkit-scratch-dead")
        with staging.scratch_folder():
            assert live.exists() and not dead.exists()
    assert not list(tmp_path.iterdir())
