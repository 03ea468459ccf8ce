"""From samples to a model's keyword arguments, and how many items their loss is a mean over.

`loaders.feed_for` makes an `Inputs` and a `Scoring` for each feed. The loader runs
`Inputs.collate`, possibly in a worker. The `Feed` converts the result and counts its items, on the
training thread.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hpcload.errors import ArgumentError, DataError
from hpcload.transformers import packed

_LABELS = ("label", "label_ids")  # which Transformers' collators rename
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")  # which kernels take as int32
_CAUSAL = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


def _base(model: Any) -> Any:
    """Return the model within `torch.compile` and PEFT."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def argument_names(model: Any, label_names: list[str]) -> set[str]:
    """Return the fields that `remove_unused_columns` keeps."""
    return {*inspect.signature(_base(model).forward).parameters, *_LABELS, *label_names}


def _shifts_labels(base: Any) -> bool:
    if getattr(getattr(base, "config", None), "is_encoder_decoder", False):
        return False
    is_listed = any(kind.__name__ in _CAUSAL for kind in type(base).__mro__)
    return is_listed or LOSS_MAPPING.get(getattr(base, "loss_type", None)) is ForCausalLMLoss


class Scoring(NamedTuple):
    """What a model's loss is a mean over."""

    shifts: bool  # each position is scored on the next label, so that the first is no target
    ignored: int  # the label that is left out
    by_rows: bool

    def count_items(self, inputs: Mapping[str, Any], rows: int) -> int:
        """Return the labels that are scored, or the rows of a batch with no tensor of labels."""
        labels = inputs.get("shift_labels", inputs.get("labels"))
        if self.by_rows or not isinstance(labels, torch.Tensor):
            return rows
        if labels.is_floating_point():
            return labels.numel()
        if self.shifts and "shift_labels" not in inputs:
            labels = labels[..., 1:]
        return int(labels.ne(self.ignored).count_nonzero())


def scoring_of(model: Any) -> Scoring:
    """Return how a model scores, or refuse a loss that is no mean."""
    base = _base(model)
    config = getattr(base, "config", None)
    tasks = tuple(kind.__name__ for kind in type(base).__mro__)
    is_ctc = any(name.endswith("ForCTC") for name in tasks)
    if is_ctc and getattr(config, "ctc_loss_reduction", "mean") != "mean":
        raise ArgumentError(
            "hpcload's Trainer weighs mean losses, but this model returns a sum. Load it with "
            "ctc_loss_reduction='mean'."
        )
    ignored = packed.IGNORED
    if any(name.endswith("ForSemanticSegmentation") for name in tasks):
        ignored = getattr(config, "semantic_loss_ignore_index", ignored)
    return Scoring(_shifts_labels(base), ignored, by_rows=is_ctc)


def _tensor(name: str, value: Any) -> Any:
    """Embeddings and losses take int64, whatever the files hold. Pixels stay bytes."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value)
    if not isinstance(value, torch.Tensor) or name in _BOUNDS:
        return value
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        return value
    if value.dtype == torch.uint8 and not name.endswith(("ids", "labels")):
        return value
    return value.long()


class Inputs:
    """Makes a model's arguments. It holds no trainer, so that a loader's processes can take it.

    `names` are the fields to keep, or None for all.
    """

    def __init__(self, collator: Callable[[list[Any]], Any], names: Collection[str] | None) -> None:
        self._collator = collator
        self._names = names

    def _used(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        used = dict(fields)
        if packed.is_packed(used):
            used["input_ids"] = used.pop(packed.token_field(used))
            for name in packed.FIELDS:
                del used[name]
            if self._names is not None:
                packed.check_dropped(used, self._names)
        if self._names is None:
            return used
        if not any(name in self._names for name in used):
            raise DataError(
                f"The model takes none of the fields {list(used)}. Name them as its arguments, or "
                "set remove_unused_columns=False if the data_collator does that."
            )
        return {name: value for name, value in used.items() if name in self._names}

    def collate(self, samples: list[Any]) -> Any:
        """Run the collator. It sees packed rows as plain ones."""
        if not isinstance(samples[0], Mapping):
            return self._collator(samples)
        batch = dict(self._collator([self._used(sample) for sample in samples]))
        if packed.is_packed(samples[0]):
            for name in packed.FIELDS:
                batch[name] = np.stack([sample[name] for sample in samples])
            if "labels" in samples[0]:
                labels = np.stack([sample["labels"] for sample in samples])
                batch["labels"] = packed.keep_ignored(batch.get("labels"), labels)
        return batch

    def of_collated(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments for what `collate` has made."""
        inputs = {name: _tensor(name, value) for name, value in batch.items()}
        if packed.is_packed(inputs):
            positions = inputs.pop("positions")
            segments = inputs.pop("segments")
            packed.keep_apart(inputs, positions, segments)
        return inputs

    def of_stacked(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments for a loader's own batch, as the default collator would."""
        if not isinstance(batch, Mapping):
            raise DataError(f"A batch must name the model's arguments, but is {type(batch)}.")
        fields = self._used(batch)
        for name in _LABELS:
            if name in fields:
                labels = torch.as_tensor(fields.pop(name))
                fields["labels"] = labels.float() if labels.is_floating_point() else labels
        if packed.is_packed(batch):
            fields.update({name: batch[name] for name in packed.FIELDS})
        return self.of_collated(fields)
