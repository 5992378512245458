import json

import pytest
import torch
import transformers
from typer.testing import CliRunner

import quantkit
from quantkit import QuantkitError
from quantkit.cli import app
from quantkit.decoding import fast_path
from quantkit.generation.chat import Chat
from tests.language import language_model

OPTIONS = dict(max_new_tokens=4, temperature=0)


def checkpoint(folder, kind="Llama", **settings):
    source = language_model(folder / "source", kind, eos_token_id=None, **settings)
    quantkit.quantize_checkpoint(source, folder / "out", device="cpu")
    return folder / "out"


@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize("kind", ["Llama", "Gemma2", "Mamba"])
def test_each_reply_is_that_to_the_whole_history(tmp_path, monkeypatch, device, kind, replays):
    if replays:
        monkeypatch.setattr(fast_path, "is_fast", lambda _: True)
    chat = Chat(checkpoint(tmp_path, kind, max_position_embeddings=64), "w1 w2", device)
    for turn, text in enumerate(("w3 w4", "w5", "w6 w7")):
        if turn == 2:  # as templates do that drop earlier reasoning
            chat.messages[2]["content"] = "w9"
        history = [*chat.messages, {"role": "user", "content": text}]
        reply = chat.say(text, **OPTIONS)
        assert reply.token_ids == quantkit.generate(chat.model, history, **OPTIONS).token_ids
    assert [m["role"] for m in chat.messages] == ["system", *["user", "assistant"] * 3]


def test_a_turn_runs_only_its_new_tokens_until_the_context_is_full(tmp_path):
    chat, lengths = Chat(checkpoint(tmp_path), device="cpu"), []
    chat.tokenizer.chat_template += "{% if add_generation_prompt %}assistant{% endif %}"
    chat.say("w3 " * 10, **OPTIONS)
    table = chat.model.get_input_embeddings()
    table.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    assert chat.say("w5", **OPTIONS).prompt_tokens == 19
    assert lengths == [4, 1, 1, 1]  # the last token of the reply, and "user w5 assistant"
    with pytest.raises(QuantkitError, match="chat has grown to 35 tokens"):
        chat.say("w3 " * 10, **OPTIONS)
    assert len(chat.messages) == 4


def test_the_command_chats_reads_stdin_and_runs_a_dense_model(tmp_path):
    def run(*arguments, stdin):
        words = ["generate", *map(str, arguments), "--json", "--max-new-tokens=4", "--device=cpu"]
        result = CliRunner().invoke(app, words, stdin, catch_exceptions=False)
        return [json.loads(line) for line in result.stdout.splitlines()]

    output, source = checkpoint(tmp_path), tmp_path / "source"
    replies = run(output, "--system", "w1", stdin=b"w3 w4\r\n\r\nw5\r\n")
    assert [reply["prompt_tokens"] for reply in replies] == [5, 12]
    (reply,) = run(source, "-", "--no-chat", stdin="\ufeffcafé\nw1\n".encode())
    dense = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert (
        reply["token_ids"]
        == dense.generate(torch.tensor([[3, 5]]), max_new_tokens=4)[0, 2:].tolist()
    )
