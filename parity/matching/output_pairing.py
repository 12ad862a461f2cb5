"""Decides which of a runtime's outputs is which of the reference's: by name, then by position, then by value."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from parity.common import margins
from parity.matching.boundaries import distances
from parity.matching.output_names import Meanings, bare, by_position, in_order, likeness, words
from parity.matching.rules import Rules
from parity.reference.expected import Expected, ExpectedExactly

OF_LAST_TOKEN = "_of_the_last_token"
"""Ends the name of an output that stands in for the whole, if only it fits the candidate's."""


def fits(shape: torch.Size, wanted: torch.Size) -> bool:
    """A runtime may merge leading axes, and add or drop axes of size 1. It may not reorder them."""
    if len(shape) == len(wanted):
        return shape == wanted
    own, whole = ([size for size in sizes if size != 1] for sizes in (shape, wanted))
    return any(own == [math.prod(whole[:cut]), *whole[cut:]] for cut in range(1, len(whole) + 1)) or own == whole


def like(real: torch.Tensor, value: torch.Tensor, rules: Rules) -> torch.Tensor:
    """`value` in the shape and the dtype of `real`, as far as it is only stored in another way. The rest will fail."""
    value = value.reshape(real.shape) if fits(value.shape, real.shape) else value
    if real.is_floating_point() and value.is_floating_point():
        is_widened = value.dtype == torch.float32 and real.element_size() < 4
        is_declared = value.dtype in (rules.noise.arithmetic, rules.noise.autocast, rules.noise.output_dtype)
        return value.to(real.dtype) if is_widened or is_declared else value
    # Engines keep indices and masks in whatever integers they like.
    are_whole = not any(tensor.is_floating_point() or tensor.is_complex() for tensor in (real, value))
    return value.to(real.dtype) if are_whole and torch.equal(value.to(real.dtype).long(), value.long()) else value


class OutputPairing:
    """`partners` goes from the reference's paths to the runtime's names. A pair need not fit: that is judged later."""

    def __init__(
        self, ours: Mapping[str, Expected | ExpectedExactly], theirs: Mapping[str, torch.Tensor], is_ordered: bool
    ) -> None:
        self._ours, self._theirs = (
            dict(ours),
            {name: theirs[name] for name in (theirs if is_ordered else in_order(theirs))},
        )
        """Those that are still without a partner."""
        self._meanings = Meanings(ours, theirs)
        self.partners: dict[str, str] = {}
        self.by_value: list[str] = []
        """The paths whose partners were chosen by nothing but their values."""
        self.by_shape: list[str] = []
        """The paths whose partners are far from them, and were chosen because they fit."""
        self._pair_by_name()
        self._take(by_position(list(ours), theirs))
        self._pair_by_value(alike=True)
        self._pair_by_shape(alike=True)
        if is_ordered and len(self._ours) == len(self._theirs):
            self._take(list(zip(self._ours, self._theirs, strict=True)))
        self._pair_by_value(alike=False)
        self._pair_by_shape(alike=False)
        # An output that is cut or transposed fits nothing, and must not drop out of sight for that.
        self._take([pair for pair in self._open_pairs(must_fit=False) if self._is_alike(*pair)])
        if not self.partners:
            self._take(list(zip(self._ours, self._theirs, strict=False))[:1])
        if is_ordered:
            self._keep_order(ours, list(theirs))

    def _take(self, pairs: Iterable[tuple[str, str]]) -> list[str]:
        taken = []
        for path, name in pairs:
            if path in self._ours and name in self._theirs:
                del self._ours[path], self._theirs[name]
                self.partners[path] = name
                taken.append(path)
        return taken

    def _fits(self, path: str, name: str) -> bool:
        real, value = self._ours[path].real, self._theirs[name]
        return real.is_floating_point() == value.is_floating_point() and fits(value.shape, real.shape)

    def _is_alike(self, path: str, name: str) -> bool:
        return bool(likeness(path, name)) and not self._meanings.rules_out(path, name)

    def _open_pairs(self, must_fit: bool) -> list[tuple[str, str]]:
        """The most alike come first."""
        pairs = [(path, name) for path in self._ours for name in self._theirs if not must_fit or self._fits(path, name)]
        return sorted(pairs, key=lambda pair: (self._meanings.rules_out(*pair), -likeness(*pair)))

    def _pair_by_name(self) -> None:
        paths = {bare(path): path for path in self._ours}
        for name in [name for name in self._theirs if bare(name) in paths]:
            path = paths[bare(name)]
            options = [one for one in (path, path + OF_LAST_TOKEN) if one in self._ours and self._fits(one, name)]
            self._take([(one, name) for one in (*options, path)])

    def _pair_by_value(self, alike: bool) -> None:
        """With `alike`, only where the two names also have a word in common."""
        groups: dict[tuple[torch.Size, bool], list[str]] = defaultdict(list)
        for path, expected in self._ours.items():
            groups[expected.real.shape, expected.real.is_floating_point()].append(path)
        near = []
        for paths in groups.values():
            if names := [name for name in self._theirs if self._fits(paths[0], name) and (words(name) or not alike)]:
                reals, masks = [self._ours[p].real for p in paths], [self._ours[p].valid for p in paths]
                table = distances([self._theirs[name] for name in names], reals, masks)
                near += [
                    (float(table[i, j]), paths[i], names[j]) for i, j in (table <= margins.NEAR).nonzero().tolist()
                ]
        pairs = [(path, name) for _, path, name in sorted(near, key=lambda found: found[0])]
        if alike:
            self._take(pair for pair in pairs if self._is_alike(*pair))
        else:
            self.by_value += self._take(pair for pair in pairs if not self._meanings.rules_out(*pair))

    def _pair_by_shape(self, alike: bool) -> None:
        """An output that is far off must not drop out of sight either."""
        if not alike or (any(map(words, self._ours)) and any(map(words, self._theirs))):
            self.by_shape += self._take([p for p in self._open_pairs(must_fit=True) if not alike or self._is_alike(*p)])

    def _keep_order(self, ours: Mapping[str, Expected | ExpectedExactly], names: list[str]) -> None:
        """Where names say nothing, a caller can tell outputs of one shape apart only by their order."""
        guessed, places = {*self.by_value}, {name: place for place, name in enumerate(names)}
        groups: dict[torch.Size, list[str]] = defaultdict(list)
        for path in [path for path in ours if path in guessed]:
            groups[ours[path].real.shape].append(path)
        for paths in groups.values():
            self.partners |= zip(
                paths, sorted(map(self.partners.__getitem__, paths), key=places.__getitem__), strict=True
            )
        self.by_value = []
