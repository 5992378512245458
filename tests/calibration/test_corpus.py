"""Each way of keeping a data set gives the text of its plainest form."""

import gzip
import json
import lzma

import pytest
import transformers
from PIL import Image

import quantkit
from quantkit.calibration.corpus import Corpus
from tests.language import language_model, write_text
from tests.support import read_all

TEMPLATE = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}"
    "<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
    "{% for k, v in c.function.arguments | items %}({{ k }}={{ v }})"
    "{% endfor %}{% endfor %}{% endfor %}"
)
TEXTS, AS_TEXT = [{"text": 'a, "b"'}, {"text": "é\nd"}], 'a, "b"<end>é\nd<end>'
CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
AS_CHAT = "<user>q<assistant>a"
TOOLS = [{"type": "function", "function": {"name": "look"}}]
CALL = {"role": "assistant", "content": None}
CALL |= {"tool_calls": [{"function": {"name": "look", "arguments": '{"at": 1}'}}]}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    found = transformers.AutoTokenizer.from_pretrained(language_model(tmp_path_factory.mktemp("m")))
    found.chat_template = TEMPLATE
    return found


def read(path, tokenizer):
    return "".join(Corpus(path, tokenizer).start(1000))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", json.dumps(TEXTS, indent=2).encode()),
        ("a.json", json.dumps({"version": 1, "data": TEXTS}).encode("utf-16")),
        ("a.json", json.dumps([record["text"] for record in TEXTS]).encode()),
        ("a.jsonl", "\n".join(json.dumps(record, indent=1) for record in TEXTS).encode()),
        ("a.json", json.dumps({"text": {n: r["text"] for n, r in enumerate(TEXTS)}}).encode()),
        ("a.jsonl.gz", gzip.compress("\n".join(map(json.dumps, TEXTS)).encode())),
        ("a.jsonl.xz", lzma.compress("\n".join(map(json.dumps, TEXTS)).encode())),
        ("a.csv", 'id,text\n1,"a, ""b"""\n2,"é\nd"\n'.encode()),
        (
            "a.CSV",
            'sep=;\r\nMy data;\r\n Text ;id\r\n"a, ""b""";1\r\n;\r\n"é\r\nd"'.encode("utf-8-sig"),
        ),
        ("a.csv", 'id, text\n1, "a, ""b"""\n2, "é\nd"\n'.encode()),
        ("a.tsv", 'text\tid\n"a, ""b"""\t1\n"é\nd"\t2\t\n'.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_containers(tmp_path, tokenizer, name, data):
    (tmp_path / name).write_bytes(data)
    assert read(tmp_path / name, tokenizer) == AS_TEXT


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"messages": CHAT}, AS_CHAT),
        ({"prompt": "q", "chosen": CHAT}, AS_CHAT),
        ({"question": "q", "answer": 0}, "<user>q<assistant>0"),
        ({"question": "q", "context": ["b", "c"], "answer": "a"}, "<user>q\n\nb\n\nc<assistant>a"),
        ({"instruction": "q", "output": "a", "history": [None]}, AS_CHAT),
        ({"messages": json.dumps(CHAT)}, AS_CHAT),
        (
            {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
            AS_CHAT,
        ),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            AS_CHAT,
        ),
        ({"prompt": "q", "completion": "a"}, AS_CHAT),
        ({"prompt": CHAT[:1], "chosen": CHAT[1:]}, AS_CHAT),
        ({"instruction": "q", "input": "", "output": "a"}, AS_CHAT),
        (
            {"instruction": "q", "input": "i", "output": "a", "system": "s"},
            "<system>s<user>q\n\ni<assistant>a",
        ),
        ({"messages": [CHAT[0], CALL], "tools": TOOLS}, "[look]<user>q<assistant>(at=1)"),
        ({"messages": CHAT, "tools": json.dumps(TOOLS)}, "[look]" + AS_CHAT),
    ],
)
def test_records_in_json_and_in_parquet(tmp_path, tokenizer, record, text):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    pyarrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert read(tmp_path / "a.jsonl", tokenizer) == read(tmp_path / "a.parquet", tokenizer) == text


def test_a_template_that_sees_only_parts(tmp_path, tokenizer, monkeypatch):
    parts = "{% for m in messages %}{% for p in m.content %}{{ p.text }}.{% endfor %}{% endfor %}"
    monkeypatch.setattr(tokenizer, "chat_template", parts)
    (tmp_path / "a.json").write_text(json.dumps(CHAT))
    assert read(tmp_path / "a.json", tokenizer) == "q.a."


def test_a_long_sorted_file_is_sampled_throughout(tmp_path, tokenizer):
    (path := tmp_path / "a.jsonl").write_text(
        "".join(f'{{"text": "{n}"}}\n' for n in range(50_000))
    )
    numbers = [int(text.removesuffix("<end>")) for text in Corpus(path, tokenizer).sample(20_000)]
    assert numbers == sorted(numbers) and 1000 < len(numbers) < 1300
    assert all(150 < sum(n // 10_000 == fifth for n in numbers) < 300 for fifth in range(5))
    assert 0.4 < sum(n % 2 for n in numbers) / len(numbers) < 0.6


def test_a_folders_strays_change_nothing_and_the_summary_says_what_was_read(tmp_path):
    source, data = language_model(tmp_path / "source", num_hidden_layers=1), tmp_path / "data"
    (data / ".cache").mkdir(parents=True)
    write_text(data / "a.txt")
    options = dict(method="gptq", calibration=data, calibration_tokens=512, device="cpu")
    quantkit.quantize_checkpoint(source, tmp_path / "clean", **options)
    for name in (".cache/a.txt", "README.md", "dataset_info.json"):
        (data / name).write_text("w90 " * 3000)
    Image.new("RGB", (8, 8)).save(data / "logo.png")
    notes = quantkit.quantize_checkpoint(source, tmp_path / "out", **options).notes
    clean, found = read_all(tmp_path / "clean"), read_all(tmp_path / "out")
    assert all(found[key].equal(clean[key]) for key in clean)
    assert (
        f"Read {data}: plain text, with no template; 512 tokens used. Not read: logo.png." in notes
    )


def test_arrow_in_its_file_form(tmp_path, tokenizer):
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.Table.from_pylist(TEXTS)
    with pyarrow.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    assert read(tmp_path / "a.arrow", tokenizer) == AS_TEXT


def test_requests_to_an_api_read_as_chats(tokenizer, tmp_path):
    said = ("user", "q"), ("model", "a")
    gemini = {"contents": [{"role": role, "parts": [{"text": text}]} for role, text in said]}
    for record in (gemini, {"custom_id": "1", "body": {"model": "m", "messages": CHAT}}):
        (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
        assert read(path, tokenizer) == AS_CHAT
