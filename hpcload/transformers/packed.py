"""Packed rows as a causal language model takes them: documents apart, and padding unscored.

A packed row is several documents end to end, as `store.packed` makes them. `Inputs` calls this for
each batch. `check_model` runs before the first packed batch of a training or an evaluation.
"""

from collections.abc import Collection
from typing import Any

import torch

from hpcload.errors import ArgumentError, DataError

IGNORED = -100  # the label that Transformers' losses leave out
FIELDS = ("positions", "segments")
_LEAST_LEAK = 1e-4  # of what other tokens do to their own document's logits


def is_packed(names: Collection[Any]) -> bool:
    """Tell whether a sample or a batch with these fields is of `store.packed`."""
    return all(name in names for name in FIELDS)


def token_field(names: Collection[Any]) -> Any:
    """Return which field of packed rows is the model's `input_ids`."""
    for name in "input_ids", "tokens":
        if name in names:
            return name
    others = [name for name in names if name not in (*FIELDS, "labels", "source")]
    if len(others) != 1:
        raise DataError(f"Packed rows have the fields {others}. Name the tokens 'input_ids'.")
    return others[0]


def check_dropped(names: Collection[Any], kept: Collection[str]) -> None:
    """Refuse to drop a mask that was packed in place of labels, since every token would count."""
    masks = [name for name in names if name not in kept and str(name).endswith(("mask", "masks"))]
    if masks and "labels" not in names:
        raise DataError(
            f"The model does not take the packed field {masks[0]!r}, so it would train on every "
            f"token. Pack 'labels', with {IGNORED} where no loss is wanted."
        )


def keep_ignored(collated: Any, labels: Any) -> torch.Tensor:
    """Return a collator's labels without what the packed ones leave out. Some copy the tokens."""
    ours = torch.as_tensor(labels).long()
    if collated is None:
        return ours
    theirs = torch.as_tensor(collated).long()
    if theirs.shape != ours.shape:
        raise DataError(
            f"The collator has made labels of shape {tuple(theirs.shape)} from packed ones of "
            f"{tuple(ours.shape)}. Let no collator pad or cut packed rows."
        )
    return theirs.where(ours != IGNORED, IGNORED)


def keep_apart(inputs: dict[str, Any], positions: torch.Tensor, segments: torch.Tensor) -> None:
    """Set the positions and labels. A model finds documents by positions only if it has no mask."""
    tokens = inputs["input_ids"]
    if tokens.shape != positions.shape:
        raise DataError(
            f"The tokens of packed rows have the shape {tuple(tokens.shape)}, and their positions "
            f"{tuple(positions.shape)}. Pack one number a token, and let no collator pad them."
        )
    inputs["position_ids"] = positions.long()
    # The model shifts the labels, so a document's first token would be a target of the one before.
    is_target = (positions > 0) & (segments > 0)
    attended = inputs.pop("attention_mask", None)
    if attended is not None and attended.shape == tokens.shape:
        is_target &= attended != 0  # documents that were padded before they were packed
    inputs["labels"] = inputs.get("labels", tokens).where(is_target, IGNORED)
    inputs["input_ids"] = tokens.where(segments > 0, 0)  # `pad` may be no token at all
    inputs["use_cache"] = False  # with a cache, too, the model does not look for documents


def check_model(model: torch.nn.Module, device: torch.device) -> None:
    """Refuse a model in which a document sees the one before it. This leaves it in eval mode."""
    tokens = torch.tensor([[1, 2, 3, 4], [5, 6, 3, 4]], device=device)
    positions = torch.tensor([[0, 1, 0, 1], [0, 1, 0, 1]], device=device)
    model.eval()
    with torch.no_grad():
        logits = model(input_ids=tokens, position_ids=positions, use_cache=False)["logits"]
    change = (logits[0] - logits[1]).abs().float()
    rounding = max(_LEAST_LEAK, 4 * torch.finfo(logits.dtype).eps)
    if change[-2:].max() > rounding * change[:-2].max():
        raise ArgumentError(
            f"In {type(model).__name__}, a document of a packed row sees the one before it, "
            "although position_ids restart. Load it with attn_implementation='sdpa' or 'eager'. "
            "If it has that, it cannot take packed rows: give it one document a row."
        )
