"""A model card's metadata and text. YAML's nodes keep each value's spelling, such as `no`."""

import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from quantkit.errors import warn

RESULTS = "model-index"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(\n|$)", re.DOTALL)


class Card(NamedTuple):
    metadata: list[tuple[yaml.Node, yaml.Node]]
    text: str

    @classmethod
    def read(cls, path: Path | None) -> Self:
        data = path.read_bytes() if path else b""
        text = data.decode(json.detect_encoding(data), "replace").replace("\r\n", "\n")
        if "\ufffd" in text:
            warn(
                f"{path} is not UTF-8, so the new card lacks some of its letters; save it as UTF-8"
            )
        if not (front := _FRONT_MATTER.match(text)):
            return cls([], text)
        try:
            node = yaml.compose(front[1] or "{}")
        except yaml.YAMLError as error:
            warn(f"the metadata of {path} does not parse, and was kept as text ({error})")
            return cls([], text)
        if isinstance(node, yaml.MappingNode):
            return cls(node.value, text[front.end() :])
        return cls([], text)

    def results(self) -> list[Any]:
        """Every result in its `model-index`."""
        nodes = (node for key, node in self.metadata if key.value == RESULTS)
        models = next((yaml.safe_load(yaml.serialize(node)) for node in nodes), None)
        listed = (m.get("results") for m in models or () if isinstance(m, dict))
        return [result for each in listed if isinstance(each, list) for result in each]

    def front_matter(self, changes: Mapping[str, Any]) -> str:
        """A change to None drops the field."""
        added = {key: value for key, value in changes.items() if value is not None}
        fields = yaml.SafeDumper(io.StringIO(), sort_keys=False).represent_data(added)
        fields.value[:0] = [pair for pair in self.metadata if pair[0].value not in list(changes)]
        return f"---\n{yaml.serialize(fields, allow_unicode=True)}---\n"
