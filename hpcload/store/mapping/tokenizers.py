"""The settings of tokenizers, of which a change may show in only a few documents of a corpus.

`identity.py` adds them to the description of a function that uses a Hugging Face tokenizer.
"""

import contextlib
import sys
from typing import Any

# A call of a Transformers tokenizer leaves these alone, unlike its backend's truncation.
_TRANSFORMERS = (
    "chat_template",
    "model_max_length",
    "padding_side",
    "truncation_side",
    "split_special_tokens",
    "special_tokens_map",
)


def _is_instance(value: Any, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def _is_bare(value: Any) -> bool:
    return _is_instance(value, "tokenizers", "Tokenizer")


def is_one(value: Any) -> bool:
    """Tell whether an object is a Hugging Face tokenizer, with no import."""
    module = "transformers.tokenization_utils_base"
    return _is_bare(value) or _is_instance(value, module, "PreTrainedTokenizerBase")


def settings(value: Any) -> dict[str, Any]:
    """Return plain values. A tokenizer's own JSON would change with the library's release."""
    names = ("truncation", "padding") if _is_bare(value) else _TRANSFORMERS
    found = {name: getattr(value, name, None) for name in names}
    with contextlib.suppress(NotImplementedError):  # a tokenizer of characters may have none
        found["get_vocab()"] = value.get_vocab()
    return found
