"""Tell which rows of fields in different files belong together.

Names decide: of parts, of samples, or in a table's column. Position does only where they say
nothing, or where the user has listed the files.

`Finder.match` runs `pair` as one task of the spread, if the fields have different paths. The
*leader* is the group whose order another is put in.
"""

import itertools
import os
from collections.abc import Iterator, Sequence

import numpy as np

from hpcload.errors import DataError
from hpcload.store.discovery import names
from hpcload.store.discovery.groups import Group
from hpcload.store.discovery.joining import check_ids, check_other_numbers, join
from hpcload.store.formats.source import listed
from hpcload.store.schema import Indices

_LIST_BOTH = "To pair them by position, list the files of both in Field([...])."


def _keys(ours: list[str], theirs: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Yield two fields' names in each way in which they may be the same."""
    for keys_of in *names.KEYS, names.first_numbers:
        yield keys_of(ours), keys_of(theirs)
    yield names.in_words_of(ours, ours), names.in_words_of(theirs, ours)
    yield names.in_words_of(ours, theirs), names.in_words_of(theirs, theirs)


def _same_names(leader: Group, group: Group) -> list[int] | None:
    """Return the number in `group` of each of the leader's files, if their names all match."""
    if leader.count != group.count:
        return None
    for ours, theirs in _keys(leader.paths, group.paths):
        numbers = {key: number for number, key in enumerate(theirs)}
        if len(numbers) == group.count and numbers.keys() == set(ours):
            return [numbers[key] for key in ours]
    if names.cores(leader.paths) == names.cores(group.paths):  # such as 1.jpg and 1.png in both
        return list(range(group.count))
    return None


def _check_rows(leader: Group, group: Group, order: Sequence[int]) -> None:
    if leader.stated and group.stated:
        return
    if leader.parts.rows != group.parts.rows or (leader.has_times and group.has_times):
        return  # the finder compares those
    for ours, theirs in enumerate(order):
        if leader.rows[ours] != group.rows[theirs]:
            raise DataError(
                f"{leader.paths[ours]} has {leader.rows[ours]:,} rows but {group.paths[theirs]} "
                f"has {group.rows[theirs]:,}, though their names pair them. If the fields "
                f"{leader.parts.name!r} and {group.parts.name!r} are only cut at other rows, list "
                "the files of both in Field([...])."
            )


def _is_cut_otherwise(one: Group, other: Group) -> bool:
    """Tell whether two fields have the same rows in different numbers of parts, with no gap."""
    if one.count == other.count or one.parts.rows != other.parts.rows:
        return False
    ours = names.part_numbers(one.paths)
    theirs = names.part_numbers(other.paths)
    if set(ours).isdisjoint(theirs):  # such as months beside years
        return True
    for group, keys in (one, ours), (other, theirs):
        numbers = names.numbers(keys)
        if numbers is None:
            continue
        firsts = [numbers[0], *(numbers[0] + np.cumsum(group.rows[:-1])).tolist()]
        if not names.counts_up(sorted(numbers)) and numbers != firsts:  # or named by first row
            return False
    return True


def _check_unrelated(one: Group, other: Group) -> None:
    """Refuse files whose names are of one kind, and yet do not all match."""
    if (one.stated and other.stated) or (one.has_times and other.has_times):
        return
    if _is_cut_otherwise(one, other):
        return
    for keys_of in names.KEYS:
        ours = dict(zip(keys_of(one.paths), one.paths, strict=True))
        theirs = dict(zip(keys_of(other.paths), other.paths, strict=True))
        numbered = names.numbers([*ours, *theirs]) is not None
        if ours.keys().isdisjoint(theirs) and (one.listed or other.listed or not numbered):
            continue
        odd = [path for key, path in ours.items() if key not in theirs]
        odd += [path for key, path in theirs.items() if key not in ours]
        if odd:
            raise DataError(
                f"fields {one} and {other} are paired by the names of their files, but there is "
                f"no partner for {listed(odd, 5)}. {_LIST_BOTH}"
            )


def _follow(leader: Group, group: Group) -> bool:
    """Put a group in the leader's order if their names match, and tell whether they do."""
    order = _same_names(leader, group)
    if order is None:
        return False
    _check_rows(leader, group, order)
    if leader.order is not None:
        order = [order[k] for k in leader.order.tolist()]
    group.arrange(order)
    group.settled = leader.settled
    return True


def _precedence(group: Group) -> tuple[bool, bool, bool, str]:
    """The sort key for leaders. It does not depend on the order in which fields were given."""
    in_order = group.samples or group.is_natural()
    return not group.settled, not group.samples, not in_order, str(group.parts.name)


def _align(groups: Sequence[Group]) -> None:
    """Put each group in the order of the first earlier one whose files have the same names."""
    several = [group for group in groups if group.count > 1]
    if len(several) < 2:
        return
    several.sort(key=_precedence)
    leaders: list[Group] = []
    for group in several:
        if not group.settled:
            if any(_follow(leader, group) for leader in leaders):
                continue
            for leader in leaders:
                _check_unrelated(leader, group)
        leaders.append(group)


def _check_position(group: Group, other: Group) -> None:
    """Refuse to pair a group by position if its order is only that of a listing."""
    paths = group.paths
    if group.order is not None:
        paths = [paths[k] for k in group.order.tolist()]
    if group.samples:
        numbers = names.numbers(names.cores(paths))
        if numbers and numbers[0] in (0, 1) and names.counts_up(numbers):
            return  # each file's name is the number of its row
        shown = listed([os.path.basename(path) for path in paths[:4]], 3)
        raise DataError(
            f"field {group} has a file a sample ({shown}), and nothing in {other} names those "
            "files, so their order is unknown. List the files in the order of its rows, in "
            "Field([...])."
        )
    if group.order is None and not group.is_natural():
        raise DataError(
            f"field {group} has parts whose order by number is not their order by name, in which "
            f"part-10 comes before part-2, and {other} could be in either. Give a glob for the "
            "order by number, or list the parts in Field([...])."
        )


def _check_positions(one: Group, other: Group) -> None:
    if (one.samples and other.samples) or (one.count > 1 and _same_names(one, other)):
        return
    for group, partner in (one, other), (other, one):
        if group.count < 2 or group.settled or group.stated:
            continue
        if group.samples or not partner.settled:
            _check_position(group, partner)


def pair(groups: Sequence[Group]) -> list[Indices | None]:
    """Return the order that each group's files need, or None where they have it.

    It runs as one task of a `Spread`. Raises DataError if the rows cannot be paired for certain.
    """
    by_file = [group for group in groups if group.by_file]
    in_bulk = [group for group in groups if not group.by_file]
    _align(in_bulk)
    for group, table in itertools.product(by_file, in_bulk):
        if not group.settled:
            join(group, table)
    _align(by_file)
    for group, other in itertools.product(by_file, in_bulk):
        if not (group.settled or group.stated):
            check_other_numbers(group, other)
        if not (group.samples or group.settled) and other.count > 1:
            _check_unrelated(group, other)
    for one, other in itertools.combinations(groups, 2):
        if one.parts.rows == other.parts.rows:
            _check_positions(one, other)
    for one, other in itertools.combinations(in_bulk, 2):
        if one.parts.rows == other.parts.rows and not (one.stated and other.stated):
            check_ids(one, other)
    return [group.order for group in groups]
