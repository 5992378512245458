"""From a config to its transformers class."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedModel

from quantkit.errors import QuantkitError
from quantkit.models.compat import get_class_from_dynamic_module, modeling_auto

_CLASSES_BY_TYPE: tuple[Mapping[str, Any], ...] = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
_CLASSIFIERS: tuple[Mapping[str, Any], ...] = (
    modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
)


def model_class(
    config: Mapping[str, Any], trusted: Path | None = None
) -> type[PreTrainedModel] | None:
    """The class that the config names. Only the code of a `trusted` folder is ever run."""
    match config:
        case {"architectures": [str(name), *_], "auto_map": dict(own)} if trusted:
            for reference in own.values():
                if isinstance(reference, str) and reference.endswith(f".{name}"):
                    return _own_class(reference, trusted)
    match config:
        case {"architectures": [str(name), *_]}:
            found = getattr(transformers, name, None)
            if isinstance(found, type) and issubclass(found, PreTrainedModel):
                return found
    return None


def classifier_class(
    cls: type[PreTrainedModel], config: Mapping[str, Any]
) -> type[PreTrainedModel]:
    """`cls` if it has labels already, or else the classifier of whole inputs of its model type."""
    if "Classification" in cls.__name__:
        return cls
    for classes in _CLASSIFIERS:
        name = classes.get(str(config.get("model_type")))
        if found := model_class({"architectures": [name[0] if isinstance(name, tuple) else name]}):
            return found
    raise QuantkitError(f"transformers has no classifier for {cls.__name__}; leave out num_labels")


def _own_class(reference: str, folder: Path) -> type[PreTrainedModel]:
    try:
        return get_class_from_dynamic_module(reference, folder)
    except Exception as error:  # it is the repository's code
        raise QuantkitError(
            f"{reference} of {folder} does not import ({error}); repair it"
        ) from None


def classes_of_type(config: Mapping[str, Any]) -> list[type[PreTrainedModel]]:
    """Those that a config could mean by its model type alone, with the bare model last."""
    names = (classes.get(str(config.get("model_type"))) for classes in _CLASSES_BY_TYPE)
    return list(filter(None, (model_class({"architectures": [name]}) for name in names)))
