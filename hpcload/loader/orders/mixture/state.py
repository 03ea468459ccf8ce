"""A mixture's part of a loader's state, which knows the sources by name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hpcload.errors import ArgumentError, integer
from hpcload.loader.orders.block_sizes import Blocks
from hpcload.loader.orders.mixture.mixer import Mixer, weights_digest
from hpcload.loader.orders.ordering import Restored
from hpcload.loader.orders.shuffle import Shuffle
from hpcload.loader.position.stored import Saved
from hpcload.store.mixed_rows import FIRST_DIGEST, SOURCE, MixedRows
from hpcload.store.schema import Name

_KEYS = "sources", "present", "categories", "samples", "weights", "since"
_LEAST_COUNT = -(2**62)  # `set_epoch` can go back past the start of an interleaving
_MOST_SHOWN = 20  # categories in a message


class Source(NamedTuple):
    """What a state keeps of a source, for good. Their order gives the codes of "source"."""

    name: str
    rows: int
    fingerprint: str
    number: int  # seeds its order
    taken: int  # rows, in all its passes
    blocks: list[int] | None

    def has_data_of(self, other: "Source") -> bool:
        """Tell whether the two have the same rows, as far as both fingerprints go."""
        shorter, longer = sorted([self.fingerprint, other.fingerprint], key=len)
        return self.rows == other.rows and longer.startswith(shorter)


def _as_list(blocks: Blocks | None) -> list[int] | None:
    return None if blocks is None else list(blocks)


def _read_sources(stored: Any) -> list[Source]:
    if not isinstance(stored, Mapping) or any(key not in stored for key in _KEYS):
        raise ArgumentError(f"The state of a mixture needs {', '.join(_KEYS)}, but lacks some.")
    try:
        sources = [Source(**each) for each in stored["sources"]]
    except TypeError as error:
        raise ArgumentError(f"Each source of the state needs {Source._fields}.") from error
    for each in sources:
        integer(f"The place of {each.name!r}", each.taken, _LEAST_COUNT)
        integer(f"The number of {each.name!r}", each.number)
    return sources


def _check_data(old: Source, new: Source) -> None:
    if old.has_data_of(new):
        return
    problem = f"it had {old.rows:,} rows and has {new.rows:,}"
    if old.rows == new.rows:
        problem = f"its {old.rows:,} rows have other values or fields"
    raise ArgumentError(
        f"Source {old.name!r} is not the data that the state was saved with: {problem}, so its "
        "place means nothing. Keep that source as it was, and give new files a new name in mix."
    )


def _renamed(gone: list[Source], new: list[Source]) -> dict[str, str]:
    """Return the new name of each source that is gone while its data is still there."""
    alike = defaultdict(list)
    for each in gone:
        alike[each.rows, each.fingerprint[:FIRST_DIGEST]].append(each)
    names: dict[str, str] = {}
    for each in sorted(new):
        for old in alike[each.rows, each.fingerprint[:FIRST_DIGEST]]:
            if old.name not in names and old.has_data_of(each):
                names[old.name] = each.name
                break
    return names


def _longer_categories(field: Name, old: Sequence[str], new: Sequence[str]) -> list[str]:
    """Return the list that continues the other, or refuse codes that have changed their meaning."""
    for code, (was, now) in enumerate(zip(old, new, strict=False)):
        if was != now:
            known = set(old)
            wanted = [*old, *(name for name in new if name not in known)]
            fix = f"categories={wanted!r})"
            if len(wanted) > _MOST_SHOWN:
                fix = 'categories=names), where the state\'s ["mixture"]["categories"] come first'
            raise ArgumentError(
                f"Code {code} of field {field!r} meant {was!r} when the state was saved, and with "
                f"these sources would mean {now!r}. To keep the codes that the model has learnt, "
                f"open the sources with Field(..., {fix}."
            )
    return [*old, *new[len(old) :]]


class MixtureState:
    """Saves and restores a `Mixer`. It remembers the sources that a resume has dropped."""

    def __init__(
        self, mixture: MixedRows, mixer: Mixer, shuffles: Sequence[Shuffle], fingerprints: list[str]
    ) -> None:
        self.mixture = mixture
        self._mixer = mixer
        self._shuffles = shuffles
        self._first_blocks = [each.blocks for each in shuffles]
        self._fingerprints = fingerprints
        self._dropped: list[Source] = []
        self._categories = self.categories()

    def categories(self) -> dict[Name, list[str]]:
        """Return the names of the codes of each field that has some, as the sources give them."""
        fields = {name: info for name, info in self.mixture.schema.items() if name != SOURCE}
        return {name: [*info.categories] for name, info in fields.items() if info.categories}

    def unread_sources(self) -> list[Source]:
        """Return the mixture's sources, as they stand before their first row."""
        blend = self.mixture.blend
        sources = []
        for k, name in enumerate(blend.names):
            counts = _as_list(self._first_blocks[k])
            sources.append(Source(name, len(blend.sources[k]), self._fingerprints[k], 0, 0, counts))
        return sources

    def save(self, epoch: int, position: int) -> dict[str, Any]:
        """Return each source's place, and how far the present weights have come."""
        mixer = self._mixer
        blend = self.mixture.blend
        taken = mixer.taken(epoch, position).tolist()
        sources = list(self._dropped)
        for k, each in enumerate(self.unread_sources()):
            counts = _as_list(self._shuffles[k].blocks)
            sources.append(each._replace(number=mixer.numbers[k], taken=taken[k], blocks=counts))
        codes = {name: k for k, name in enumerate(self.mixture.schema[SOURCE].categories or ())}
        sources.sort(key=lambda each: codes.get(each.name, len(codes)))
        return {
            "sources": [each._asdict() for each in sources],
            "present": [*blend.names],
            "categories": [[field, [*names]] for field, names in self._categories.items()],
            "samples": mixer.length(epoch),
            "weights": weights_digest(mixer.numbers, blend.shares),
            "since": mixer.since(epoch, position),
        }

    def restore(self, stored: Any, saved: Saved) -> Restored:
        """Undo `save`, for sources that may be others by now. A refusal changes nothing."""
        blend = self.mixture.blend
        earlier = _read_sources(stored)
        since = integer("since", stored["since"], _LEAST_COUNT)
        categories = self.categories()
        for field, names in stored["categories"]:
            categories[field] = _longer_categories(field, names, categories.get(field, ()))
        known, renamed = self._match(earlier)
        ours = [known[name] for name in blend.names]
        blocks = [
            None if first is None else Blocks.restore(each.blocks, each.rows)
            for first, each in zip(self._first_blocks, ours, strict=True)
        ]

        for shuffle, counts in zip(self._shuffles, blocks, strict=True):
            shuffle.blocks = counts
        present = set(blend.names)
        self._dropped = [each for each in known.values() if each.name not in present]
        self._categories = categories
        numbers = [each.number for each in ours]
        if stored["weights"] != weights_digest(numbers, blend.shares):
            since = 0
        taken = [each.taken for each in ours]
        self._mixer.restore(numbers, taken, since, saved.place.epoch, saved.place.offset)
        has_moved = self.mixture.code_sources(tuple(known))
        return Restored(
            self._fit_epoch(saved, stored["samples"]),
            self._changes(earlier, stored["present"], renamed),
            tuple(known) if has_moved else None,
        )

    def _match(self, earlier: list[Source]) -> tuple[dict[str, Source], dict[str, str]]:
        """Return all sources, past and present, in the order of their codes, and the new names."""
        ours = {each.name: each for each in self.unread_sources()}
        theirs = {each.name: each for each in earlier}
        for each in earlier:
            _check_data(each, ours.get(each.name, each))
        gone = [each for each in earlier if each.name not in ours]
        renamed = _renamed(gone, [each for each in ours.values() if each.name not in theirs])
        known = {}
        for each in earlier:
            name = renamed.get(each.name, each.name)
            known[name] = each._replace(name=name)
        added = [name for name in ours if name not in known]
        first = max((each.number + 1 for each in earlier), default=0)
        numbers = {name: number for number, name in enumerate(sorted(added), first)}
        for name in added:
            known[name] = ours[name]._replace(number=numbers[name])
        return known, renamed

    def _fit_epoch(self, saved: Saved, samples: int | None) -> Saved:
        """Give the epoch under way the new length, unless it had ended or has passed that."""
        place = saved.place
        furthest = place
        head = saved.marks.head if saved.marks else None
        if head is not None and head.epoch == place.epoch and head.offset > place.offset:
            furthest = head
        is_over = furthest.at_end or furthest.offset >= self._mixer.samples
        if is_over and furthest.offset and samples != self._mixer.samples:
            self._mixer.close(place.epoch, furthest.offset)
            return saved._replace(place=place._replace(at_end=furthest is place))
        if place.at_end:
            self._mixer.note_end(place.epoch, place.offset, True)
        return saved

    def _changes(
        self, earlier: list[Source], present: list[str], renamed: dict[str, str]
    ) -> dict[str, Any]:
        names = self.mixture.blend.names
        before = [renamed.get(name, name) for name in present]
        known = {renamed.get(each.name, each.name) for each in earlier}
        stayed = set(before) & set(names)
        order = [name for name in names if name in stayed]
        changes = {
            "added": [name for name in names if name not in known],
            "dropped": [name for name in before if name not in stayed],
            "returned": [name for name in names if name in known and name not in stayed],
            "renamed": renamed,
            "reordered": order != [name for name in before if name in stayed],
        }
        return {kind: change for kind, change in changes.items() if change}
