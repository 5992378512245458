"""Turn one record of a data set into the text that the model would be given."""

import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from quantkit.errors import QuantkitError

Message = dict[str, Any]

# The names that data sets give each part, with the likeliest first.
_CHAT = "messages", "conversations", "conversation", "contents"
_TEXT = "text", "content", "sentence", "document"
_QUESTION = "instruction", "prompt", "question", "query", "problem"
_CONTEXT = "input", "context"
_ANSWER = "output", "response", "completion", "answer", "chosen", "solution"
FIELDS = frozenset((*_CHAT, *_TEXT, *_QUESTION, *_CONTEXT, *_ANSWER))
_TODAY, _DAY = re.compile(r"""strftime_now\((['"])(.*?)\1\)"""), datetime(2025, 1, 15)
_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}


def is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def document(record: Any, tokenizer: Any, where: str) -> tuple[str, bool]:
    """The text, which is empty for a blank record, and whether the chat template made it."""
    if not isinstance(record, dict):
        record = {"messages" if isinstance(record, list) else "text": record}
    if isinstance(record.get("body"), dict):  # a request in a batch for OpenAI's API
        record = record["body"]
    fields = {key.strip().lower(): value for key, value in record.items()}
    if FIELDS.isdisjoint(fields):
        raise QuantkitError(
            f'{where} has the fields {", ".join(record) or "(none)"}; it needs "text", '
            '"messages", "conversations", or an "instruction" or "prompt" and its "output"'
        )

    def first(names: tuple[str, ...]) -> Any:
        found = (fields.get(name) for name in names)
        return next((v for v in found if (v.strip() if isinstance(v, str) else v or v == 0)), None)

    end = tokenizer.eos_token or "\n\n"
    if chat := _decoded(first(_CHAT)):
        turns = chat
    elif (text := first(_TEXT)) is not None:
        if not isinstance(text, str):
            raise QuantkitError(f"the text of {where} is {text!r:.40}, which is no string")
        return text + end, False
    else:
        asked, answer = (
            [_joined(first(_QUESTION)), _joined(first(_CONTEXT))],
            _joined(first(_ANSWER)),
        )
        if not any(isinstance(part, list) for part in (*asked, answer)):
            question = "\n\n".join(str(part) for part in asked if part is not None)
            if not (question and answer is not None and tokenizer.chat_template):
                whole = "\n\n".join(str(part) for part in (question, answer) if part or part == 0)
                return whole and whole + end, False
            asked = [question]
        elif (
            isinstance(answer, list)
            and is_message(answer[0])
            and answer[0].get("role") in ("system", "user")
        ):
            asked = [None]  # a preference pair's answer is often the whole chat, prompt included
        history = fields.get("history") if isinstance(fields.get("history"), list) else None
        pairs = [
            *(pair for pair in history or () if isinstance(pair, list) and len(pair) == 2),
            (asked[0], answer),
        ]
        said = (each for pair in pairs for each in zip(("user", "assistant"), pair, strict=True))
        turns = [turn for role, content in said for turn in _turns(role, content)]
    if not isinstance(turns, list) or not all(map(is_message, turns)):
        raise QuantkitError(f'each message in {where} needs a "role" and its "content"')
    messages = list(map(_message, turns))
    if not any(m["content"] or m.get("tool_calls") for m in messages):
        raise QuantkitError(f'each message in {where} needs a "role" and its "content"')
    if (system := first(("system", "system_prompt"))) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": str(system)})
    tools = _without_nulls(_decoded(first(("tools",))))
    return _in_template(
        messages, tools if isinstance(tools, list) else None, tokenizer, where
    ), True


def _joined(value: Any) -> Any:
    """A list of passages as one text."""
    is_passages = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return "\n\n".join(value) if is_passages else value


def _turns(role: str, content: Any) -> list[Any]:
    """A prompt or a completion may be a list of messages itself."""
    if isinstance(content, list) and all(map(is_message, content)):
        return content
    return [] if content is None else [{"role": role, "content": content}]


def _decoded(value: Any) -> Any:
    """Tables and OpenAI's format hold nested values as strings of JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the fields of all, and a template asks which ones it has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _message(turn: Message) -> Message:
    message = _without_nulls(turn)
    role = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    if not (content := message.pop("content", None)) and content != 0:
        content = message.pop("value", "") or message.pop("parts", "")
    if isinstance(content, list):  # of parts, whose pictures and sound are not here to be read
        parts = (part.get("text", "") if isinstance(part, dict) else part for part in content)
        content = "".join(map(str, parts))
    if calls := _decoded(message.pop("tool_calls", None)):
        for call in message.setdefault("tool_calls", calls):
            function = call.get("function", call) if isinstance(call, dict) else {}
            if "arguments" in function:
                function["arguments"] = _decoded(function["arguments"])
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    return {**message, "role": _ROLES.get(role, role), "content": text}


def _in_template(messages: list[Message], tools: Any, tokenizer: Any, where: str) -> str:
    """Some templates of multimodal models see only content that comes as a list of parts."""
    if not tokenizer.chat_template:
        raise QuantkitError(f'{where} is a chat, but the model has no chat template; use "text"')
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    words: list[str] = next((m["content"].split() for m in messages if m["role"] == "user"), [])
    texts, causes = [], []
    for form in (messages, in_parts):
        try:
            # Today's date in a template would change the weights from day to day.
            template = _TODAY.sub(
                lambda m: repr(_DAY.strftime(m[2])), tokenizer.get_chat_template(None, tools)
            )
            options = {"tools": tools, "chat_template": template, "tokenize": False}
            texts.append(str(tokenizer.apply_chat_template(form, **options)))
        except Exception as error:  # a template may raise anything
            causes.append(error)
        if texts and all(word in texts[-1] for word in words[:8] if word.isalnum()):
            return texts[-1]
    if not texts:
        raise QuantkitError(f"the model's chat template rejects {where} ({causes[0]})")
    return texts[0]
