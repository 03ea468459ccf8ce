"""Compute how a user's sampler differs from its initial state, and apply such differences.

`UserOrder` makes a `SamplerState` with the loader. It calls `changes` before each pass and for a
checkpoint, and `apply` to restore one or to undo a trial pass. Nothing here is collective.
"""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from hpcload.loader.orders.sampler.parts import SCALARS, Parts, is_of_the_job, is_users
from hpcload.loader.orders.sampler.value_images import Image, Images, Live, fits, misfit
from hpcload.trees.objects import attributes

# By place: "NAME/ATTRIBUTE", "NAME/" for a container's contents, or "NAME/state_dict()".
Changes = dict[str, Image]
_ABSENT = ("absent",)
_STATE_DICT = "state_dict()"


def shown(place: str) -> str:
    """Spell a place as a program would."""
    name, _, attribute = place.rpartition("/")
    return f"{name}.{attribute}" if attribute else name


def _assign(holder: Any, attribute: str, value: Any) -> None:
    if isinstance(holder, type):
        setattr(holder, attribute, value)
    else:
        object.__setattr__(holder, attribute, value)  # it may be frozen


def _remove(holder: Any, attribute: str) -> None:
    if isinstance(holder, type):
        delattr(holder, attribute)
    else:
        object.__delattr__(holder, attribute)


class SamplerState:
    """Compares a sampler with what it was when this was made, of which it keeps a copy.

    The objects that it held then are changed in place, since the program may hold them too.
    """

    def __init__(self, sampler: Any, data: Any) -> None:
        self._parts = Parts(sampler, data)
        self._images = Images(self._parts.known)
        self.iterators = self._parts.iterators
        self.runs_users_code = any(is_users(type(each)) for each in self._parts.holders.values())
        self._adopted: dict[str, Any] = {}
        self._first = self._read()

    def adopt(self) -> None:
        """Change in place, too, the objects that attributes have been given so far."""
        for name, holder in self._parts.holders.items():
            for attribute, value in attributes(holder).items():
                if not isinstance(value, (*SCALARS, tuple, frozenset)):
                    image = self._images.of(value)
                    if isinstance(image, tuple) and image[0] != "known":
                        self._adopted[f"{name}/{attribute}"] = value

    def _read_attributes(self, name: str) -> Changes:
        found = {}
        for attribute, value in attributes(self._parts.holders[name]).items():
            place = f"{name}/{attribute}"
            if name in self._parts.savers:
                # Its own state has the rest. Loading that may set a flag, such as where to go on.
                if isinstance(value, SCALARS):
                    found[place] = self._images.of(value)
            elif place in self._adopted and self._adopted[place] is value:
                found[place] = "adopted", self._images.of(value)
            else:
                image = self._images.of(value)
                left_alone = isinstance(image, Live) and is_of_the_job(value)
                found[place] = self.first(place) if left_alone else image
        return found

    def _read(self) -> Changes:
        found = {}
        for name, container in self._parts.containers.items():
            found[f"{name}/"] = self._images.contents(container)
        for name in self._parts.holders:
            found |= self._read_attributes(name)
        for name, saver in self._parts.savers.items():
            # One that the loop has yet to fill may have no state to give.
            with contextlib.suppress(AttributeError):
                found[f"{name}/{_STATE_DICT}"] = Images({}).of(saver.state_dict())
        return found

    def changes(self, also: Collection[str] = ()) -> Changes:
        """Return what the places that have changed hold now, and `also` those."""
        now = dict.fromkeys([*self._first, *also], _ABSENT) | self._read()
        return {
            place: image
            for place, image in now.items()
            if place in also or image != self._first.get(place, _ABSENT)
        }

    def first(self, place: str) -> Image:
        """Return what a place held at first."""
        return self._first.get(place, _ABSENT)

    def apply(self, changes: Mapping[str, Image]) -> None:
        """Make the sampler as it was at first, but for `changes`.

        Raises ArgumentError if they are of a sampler with other parts.
        """
        now = self._read()
        wanted = dict.fromkeys(now, _ABSENT) | self._first | dict(changes)
        for name, saver in self._parts.savers.items():
            place = f"{name}/{_STATE_DICT}"
            image = wanted.pop(place, _ABSENT)
            if image not in (_ABSENT, now.get(place)):
                saver.load_state_dict(Images({}).build(image))
                loaded = self._read_attributes(name)
                wanted = dict.fromkeys(loaded, _ABSENT) | wanted
                now = {k: each for k, each in now.items() if not k.startswith(f"{name}/")} | loaded
        for place, image in wanted.items():
            if image != now.get(place, _ABSENT):
                self._write(place, image)

    def _write(self, place: str, image: Image) -> None:
        name, _, attribute = place.rpartition("/")
        owners = self._parts.holders if attribute else self._parts.containers
        if name not in owners or attribute == _STATE_DICT:
            raise misfit(shown(place))
        if not attribute:
            self._images.fill(name, owners[name], image)
        elif image == _ABSENT:
            _remove(owners[name], attribute)
        elif isinstance(image, tuple) and image[0] == "adopted":
            _assign(owners[name], attribute, self._refilled(place, image[1]))
        else:
            _assign(owners[name], attribute, self._images.build(image))

    def _refilled(self, place: str, image: Image) -> Any:
        """Return the object that a place has adopted, with the contents of `image`."""
        new = self._images.build(image)
        old = self._adopted.get(place)
        contents = self._images.contents(new)
        if type(old) is type(new) and fits(old, contents):
            self._images.fill(shown(place), old, contents)
        else:
            self._adopted[place] = new
        return self._adopted[place]
