"""The real client, against a small server on this machine that stands in for the Hub."""

import errno
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from huggingface_hub import ModelCard, constants, errors

import quantkit
from quantkit import QuantkitError
from tests.formats.test_import import write_foreign
from tests.support import contents, edit_json, logits, saved_model, tiny_model

REPO, COMMITS = "some/model", {"main": "a" * 40, "v2": "b" * 40}
CARD = "---\nlicense: mit\nbase_model: its/parent\n---\n# A model\nIt is small.\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = (
            unquote(urlsplit(self.path).path).removeprefix("/api/models").removeprefix(f"/{REPO}")
        )
        _, kind, revision, name = [*path.split("/", 3), "", "", ""][:4]
        commit = COMMITS.get(revision or "main", revision)
        if not (folder := self.server.root / commit).is_dir():
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if not self.server.lists and kind != "resolve":
            return self.reply(404, b"")
        if kind == "resolve" and not (folder / name).is_file():
            return self.reply(404, b"")
        if kind == "resolve":
            data = (folder / name).read_bytes()
            tags = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
            return self.reply(200, data, tags)
        files = [p for p in folder.rglob("*") if p.is_file()]
        tree = [
            dict(type="file", path=str(p.relative_to(folder)), size=p.stat().st_size)
            | dict(oid=hashlib.sha1(p.read_bytes()).hexdigest())
            for p in files
        ]
        self.reply(200, json.dumps(tree if kind == "tree" else dict(id=REPO, sha=commit)).encode())

    do_HEAD = do_GET

    def reply(self, status, data, headers=None):
        self.send_response(status)
        for header in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, request):
    """The folders of the two commits."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, address = tmp_path / "hub", f"http://127.0.0.1:{server.server_port}"
    server.lists = getattr(request, "param", True)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    send = (client := type(huggingface_hub.get_session())).send

    def send_here_only(self, request, **options):
        assert str(request.url).startswith(f"{address}/")
        return send(self, request, **options)

    monkeypatch.setattr(client, "send", send_here_only)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    main, other = (server.root / commit for commit in COMMITS.values())
    (saved_model(main) / "README.md").write_text(CARD)
    yield main, other
    server.shutdown()
    server.server_close()


def cached(tmp_path):
    return {path.name for path in tmp_path.glob("cache/*/snapshots/**/*") if path.is_file()}


def test_one_copy_of_the_weights_comes_and_the_card_says_whose_they_are(hub, tmp_path):
    for name in ("pytorch_model.bin", "onnx/model.onnx", "1_Pooling/config.json"):
        (hub[0] / name).parent.mkdir(exist_ok=True)
        (hub[0] / name).write_text("{}")
    (hub[0] / "modules.json").write_text('[{"path": "1_Pooling"}]')
    summary = quantkit.quantize_checkpoint(
        REPO, "out", group_size=64, overrides={"*.o_proj": "int8"}
    )
    assert not cached(tmp_path) & {"pytorch_model.bin", "model.onnx"}
    assert "onnx/, pytorch_model.bin" in summary.notes[0]
    assert (tmp_path / "out" / "1_Pooling" / "config.json").exists()
    card = ModelCard.load("out/README.md")
    assert card.data.to_dict() == dict(
        license="mit", base_model=REPO, base_model_relation="quantized"
    )
    command = (
        f"quantize {REPO} OUTPUT --bits 4 --group-size 64 --method auto --set '*.o_proj=int8-pc'"
    )
    assert all(words in card.text for words in ("It is small.", command, "quantkit.load("))
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert (config["scheme"], config["bits"], config["group_size"]) == ("int4-g64", 4, 64)


def test_a_revision_and_a_subfolder(hub, tmp_path):
    saved_model(hub[1] / "small", "gpt2")
    options, output = dict(revision="v2", subfolder="small"), hub[0] / "int4"
    quantkit.quantize_checkpoint(REPO, output, **options)
    assert quantkit.verify(output, REPO, device="cpu", **options).ok
    model = quantkit.load(REPO, "cpu", revision=COMMITS["main"], subfolder="int4")
    assert torch.equal(logits(model), logits(quantkit.load(output, "cpu")))
    assert model.config.model_type == "gpt2"
    for source, options, message in (
        (REPO, dict(revision="v3"), "no revision 'v3'"),
        (REPO, dict(subfolder="large"), "no model in the subfolder"),
        (REPO, dict(subfolder="../x"), "outside the model"),
        (hub[0], dict(revision="v2"), "on disk"),
    ):
        with pytest.raises(QuantkitError, match=message):
            quantkit.quantize_checkpoint(source, "out", **options)


def test_offline_with_only_the_files_that_transformers_fetches(hub, tmp_path, monkeypatch):
    huggingface_hub.snapshot_download(REPO, allow_patterns=["config.json", "model.safetensors"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    quantkit.quantize_checkpoint(REPO, "out")
    assert quantkit.verify("out", REPO, device="cpu").ok and "README.md" not in cached(tmp_path)
    with pytest.raises(QuantkitError, match=r"no/model.*check the name"):
        quantkit.quantize_checkpoint("no/model", "other")


@pytest.mark.parametrize("hub", [False], indirect=True)
def test_a_mirror_that_serves_no_list_of_files(hub, tmp_path):
    tiny_model("llama").save_pretrained(hub[1], max_shard_size="100KB")
    edit_json(hub[1] / "config.json", lambda c: c.update(auto_map={"AutoThing": "own.Thing"}))
    (hub[1] / "own.py").write_text("from .parts import x")
    for name in ("parts.py", "vocab.txt", "README.md", "train.py"):
        (hub[1] / name).write_text("x = 1")
    quantkit.quantize_checkpoint(REPO, "out", revision="v2")
    assert {"own.py", "parts.py", "vocab.txt"} < {*contents(tmp_path / "out")}
    assert "train.py" not in cached(tmp_path)
    assert quantkit.verify("out", REPO, revision="v2", device="cpu").ok


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError("403", response=Mock(headers={})), "is gated; ask for access"),
        (OSError(errno.ENOSPC, "No space left on device"), "could not download .* No space left"),
    ],
)
def test_a_failed_download_keeps_its_cause(hub, monkeypatch, error, message):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=error))
    with pytest.raises(QuantkitError, match=message):
        quantkit.quantize_checkpoint(REPO, "out")


def test_advice_names_the_repository_and_not_a_snapshot_without_weights(hub):
    for folder in (hub[0], hub[1] / "gptq"):
        write_foreign(folder, "gptq")
    with pytest.raises(QuantkitError, match=f"`quantkit convert {REPO} OUTPUT --to quantkit`"):
        quantkit.quantize_checkpoint(REPO, "out")
    with pytest.raises(QuantkitError, match=rf"download {REPO} --revision v2 --quiet\)/gptq OUT"):
        quantkit.quantize_checkpoint(REPO, "out", revision="v2", subfolder="gptq")
    assert quantkit.convert(REPO, "out", "quantkit").bits_per_weight < 6
