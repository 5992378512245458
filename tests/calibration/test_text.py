import json

import pytest
import torch
from transformers import PreTrainedTokenizerFast

from quantkit import QuantkitError
from quantkit.calibration.options import Calibration
from quantkit.calibration.sampling import sample_windows
from quantkit.calibration.text import corpus_of, read_windows, sample_rows, windows
from quantkit.checkpoint.sources.source import open_source
from quantkit.models.opening import as_model
from quantkit.running.causal import CausalRunner
from quantkit.running.weights import Weights
from tests.language import LENGTH, language_model

CPU = torch.device("cpu")
CHAT = [{"role": "user", "content": "w1 café"}, {"role": "assistant", "content": "w2"}]
LINES = json.dumps({"text": "w5 café", "id": 7}) + "\n" + json.dumps({"messages": CHAT}) + "\n"
LINES_IDS = [9, 3, 0, 1, 5, 3, 2, 6]


def runner_of(folder):
    weights = Weights.of_source(as_model(open_source(folder)), CPU, "gptq")
    return CausalRunner(weights, CPU)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder = language_model(tmp_path_factory.mktemp("model"))
    return runner_of(folder)


def calibration_windows(model, corpus, count):
    return windows(model, sample_rows(model, corpus, count)[0])


def read(opened, path, data, count=4):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_windows(opened, corpus_of(opened, path, count), count).tolist()


@pytest.mark.parametrize(
    ("name", "data", "ids"),
    [
        ("a.txt", "w1\ncafé w2\n", [5, 3, 6]),
        ("a.txt", "\ufeffw1\r\ncafé w2", [5, 3, 6]),
        ("a.jsonl", LINES, LINES_IDS),
        ("a.JSONL", "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"), LINES_IDS),
        ("a.txt", LINES.rstrip(), LINES_IDS),
        ("a.jsonl", '{"text": "w1 \\ud83d w2"}\n{"text": ""}\n{"text": null}', [5, 4, 6, 0]),
    ],
)
def test_files_as_people_save_them(opened, tmp_path, name, data, ids):
    assert read(opened, tmp_path / name, data) == [ids]


def test_windows_are_the_first_whole_ones(opened, tmp_path):
    words, ids = [f"w{n % 90}" for n in range(9000)], torch.arange(9000) % 90 + 4
    whole = ids[: 4 * LENGTH].view(4, LENGTH).tolist()
    assert read(opened, tmp_path / "long.txt", " ".join(words)) == whole
    assert read(opened, tmp_path / "short.txt", " ".join(words[:70])) == whole[:2]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "", "holds no text"),
        ("a.txt", "café w1".encode("cp1252"), "not UTF-8"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0", "not UTF-8"),
        ("a.jsonl", '{"text": "w1"}\n{"text": ', "line 2 of .* is not JSON"),
        ("a.jsonl", '{"words": "w1"}', 'has the fields words; it needs "text"'),
        ("a.jsonl", '{"messages": [{"who": "human", "says": "w1"}]}', 'needs a "role"'),
        ("a.csv", "id,words\n1,w1", "no header names a column of text"),
        ("a.csv", "id,text\n1,w1, w2", "line 2 of .* more cells than the header"),
        ("a.parquet", "w1 w2", "is damaged"),
    ],
)
def test_a_bad_file_is_explained(opened, tmp_path, name, data, message):
    with pytest.raises(QuantkitError, match=message):
        read(opened, tmp_path / name, data)


def test_little_text_is_refused_or_remarked_on(opened, tmp_path):
    (path := tmp_path / "a.txt").write_text("w1 " * 100)
    with pytest.raises(QuantkitError, match="too few to calibrate"):
        calibration_windows(opened, corpus_of(opened, path, 32), 32)
    path.write_text("w1 " * 520)
    with pytest.warns(UserWarning, match="fills 16 of 32 windows"):
        calibration_windows(opened, corpus_of(opened, path, 32), 32)


def test_a_missing_tokenizer_is_named(tmp_path):
    folder = language_model(tmp_path / "model", "GPT2")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    model = runner_of(folder)
    with pytest.raises(QuantkitError, match="gptq needs the tokenizer"):
        read(model, tmp_path / "a.txt", "w1 w2 w3")


def test_calibration_takes_windows_from_all_over_a_file(opened, tmp_path):
    (path := tmp_path / "a.txt").write_text("".join(f"w{n} " * 2000 for n in range(64)))
    words = calibration_windows(opened, corpus_of(opened, path, 16), 16).unique()
    assert len(words) > 12 and words.diff().max() < 8 and words.max() > 56


def test_a_fault_far_into_a_file_only_ends_it(opened, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(LINES * 200 + "{")
    with pytest.warns(UserWarning, match="line 401 .* enough text without it"):
        assert len(calibration_windows(opened, corpus_of(opened, path, 16), 16)) == 16


def test_a_huge_record_never_reaches_the_tokenizer_whole(opened, tmp_path, monkeypatch):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"text": "w1 w2 " * 2_000_000}))
    lengths, tokenize = [], PreTrainedTokenizerFast.__call__

    def measured(self, words, **options):
        lengths.append(len(words))
        return tokenize(self, words, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", measured)
    assert len(calibration_windows(opened, corpus_of(opened, path, 600), 600)) == 600
    assert max(lengths) < 200_000


def test_every_window_starts_as_the_tokenizer_starts_a_text(tmp_path):
    folder = language_model(tmp_path / "model", bos="user")
    model = runner_of(folder)
    (path := tmp_path / "a.txt").write_text("w1 " * 2000)
    read = [
        take(model, corpus_of(model, path, 16), 16) for take in (read_windows, calibration_windows)
    ]
    for rows in (*read, sample_windows(model, 16, LENGTH, Calibration(CPU))):
        assert rows.shape == (16, LENGTH) and (rows[:, 0] == 1).all()
