"""A suite: cases, crossed with backends, dtypes and a grid of options."""

import inspect
import itertools
import math
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Generic, Protocol, TypeVar

import torch

from parity.common import dtypes as dtype_names
from parity.common.current_test import PYTEST
from parity.common.errors import InvalidArgument, suggest
from parity.common.limits import limit, require_within
from parity.common.paths import leaves
from parity.suite.case import Case
from parity.suite.dims import Dim, allowed_values, as_sizes, is_size
from parity.suite.factories import require_provided, unprovided
from parity.suite.inputs import Spec

_RESERVED = ("dtype", "device", "reference", "seed")
_OF_BACKENDS = ("mesh", "world_size", "rank")
_FEWER_ITEMS = "Use a smaller grid, or move its sizes to dims, from which examples are drawn"


class NamedBackend(Protocol):
    """What a declaration needs to know of a backend."""

    offers: Sequence[str]
    sizes: Mapping[str, int]

    @property
    def label(self) -> str: ...


B = TypeVar("B", bound=NamedBackend)


class Declaration(Generic[B]):
    """The arguments of a `parity.Suite`, read and validated. That subclass says what backends are, and runs them."""

    _backend_class: type
    _default_backend: Callable[[], B]

    def __init__(
        self,
        cases: Sequence[Case],
        *,
        dims: Mapping[str, int | tuple[int, int] | list[int] | Dim] | None = None,
        grid: Mapping[str, Sequence[Any]] | None = None,
        examples: Sequence[Mapping[str, int]] = (),
        backends: Sequence[B] | None = None,
        dtypes: Sequence[torch.dtype | str] = (torch.float32,),
        max_examples: int | None = None,
    ) -> None:
        __tracebackhide__ = True
        try:
            self.cases = _listed("cases", cases, Case)
            self.dims = {name: as_sizes(name, sizes) for name, sizes in _table("dims", dims).items()}
            self.grid = {name: _listed(f"grid[{name!r}]", v, object) for name, v in _table("grid", grid).items()}
            self.examples = _listed("examples", examples, Mapping) if examples else []
            backends = [self._default_backend()] if backends is None else backends
            self.backends: list[B] = _listed("backends", backends, self._backend_class)
            self.dtypes = [dtype_names.resolve(dtype) for dtype in _listed("dtypes", dtypes, object)]
            self.max_examples = max_examples
            count = math.prod(map(len, (self.cases, self.backends, self.dtypes, *self.grid.values())))
            require_within("items", count, f"The suite has {count:,} items", _FEWER_ITEMS)
            self._validate_names()
            self._validate_examples()
            for backend in self.backends:
                self._validate_dims(backend)
                for case in self.cases:
                    self._validate_case(case, backend)
        except InvalidArgument as error:
            # The line that declares the suite is all the traceback that its author needs.
            raise InvalidArgument(getattr(error, "reason", str(error))) from None
        if PYTEST.suites is not None:
            frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(inspect.currentframe())]
            PYTEST.suites += [(self, code.co_filename, line) for code, line in frames if code.co_name == "<module>"][:1]

    def grid_points(self) -> Iterator[dict[str, Any]]:
        for values in itertools.product(*self.grid.values()):
            yield dict(zip(self.grid, values, strict=True))

    def fixtures_of(self, case: Case, backend: B) -> list[str]:
        """What the factories ask for beside what parity provides. A name that is nearly one of those is a slip."""
        own = [*self.dims, *self.grid, *_RESERVED, *_OF_BACKENDS, *backend.sizes, *backend.offers]
        factories = filter(callable, (case.reference, case.candidate, case.inputs))
        asked = dict.fromkeys(name for factory in factories for name in unprovided(factory, own))
        return [name for name in asked if not get_close_matches(name, own, cutoff=0.85)]

    def _validate_names(self) -> None:
        _require_unique("cases are named", (case.name for case in self.cases), "Rename one.")
        _require_unique("backends are", (backend.label for backend in self.backends), "Remove one.")
        _require_unique("dtypes are", map(dtype_names.name_of, self.dtypes), "Remove one.")
        _require_unique("dims or grid options are named", [*self.dims, *self.grid], "Keep it in one of the two.")
        for name, values in self.grid.items():
            _require_unique(f"values of grid[{name!r}] are", map(repr, values), "Remove one.")
        taken = {*_RESERVED, *(name for backend in self.backends for name in (*backend.offers, *backend.sizes))}
        for name in [*self.dims, *self.grid]:
            if name in taken:
                raise InvalidArgument(f"{name!r} cannot name a dim or grid option: parity provides it. Rename it.")

    def _validate_examples(self) -> None:
        if self.max_examples is not None and not is_size(self.max_examples):
            raise InvalidArgument(f"max_examples={self.max_examples!r} must be a whole number, 0 or more.")
        if self.max_examples == 0 and not self.examples:
            raise InvalidArgument("max_examples=0 with no examples would run nothing. Pin one with examples=[{...}].")
        for example in self.examples:
            for name, value in example.items():
                if name not in self.dims and name != "seed":
                    raise InvalidArgument(
                        f"The example {example} sets an unknown dim {name!r}. {suggest(name, self.dims)}"
                    )
                if not is_size(value):
                    raise InvalidArgument(f"The example {example} sets {name!r} to {value!r}. Give a whole number.")

    def _validate_dims(self, backend: B) -> None:
        for point in self.grid_points():
            known = {**backend.sizes, **{name: value for name, value in point.items() if is_size(value)}}
            for name, sizes in self.dims.items():
                for factor in sizes.names if isinstance(sizes, Dim) else ():
                    if factor not in known:
                        raise InvalidArgument(
                            f"Dim {name!r} is a multiple of {factor!r}, which is not an earlier dim, a whole-number "
                            f"grid option or a size of the backend {backend.label}. {suggest(factor, known)}"
                        )
                known[name] = allowed_values(name, sizes, known)[0]

    def _validate_case(self, case: Case, backend: B) -> None:
        options = list(dict.fromkeys([*self.dims, *self.grid, *backend.sizes]))
        # A suite that a running test declares is never collected, and so gets no fixtures.
        common = [*options, "dtype", "device", *(() if PYTEST.test else self.fixtures_of(case, backend))]
        fix = "Add it to dims or grid, or give it a default. A factory returns the module or function to be called."
        require_provided(case.reference, common, f"Case {case.name!r}: the reference factory", fix)
        require_provided(
            case.candidate,
            list(dict.fromkeys([*common, "reference", *backend.offers])),
            f"Case {case.name!r}: on the backend {backend.label}, the candidate factory",
            fix,
        )
        for _, leaf in leaves(case.inputs, "input"):
            for name in leaf.names() if isinstance(leaf, Spec) else ():
                if name not in options:
                    raise InvalidArgument(
                        f"Case {case.name!r}: an input's shape uses the unknown dim {name!r}. "
                        f"{suggest(name, options)} Add it to dims."
                    )
        if callable(case.inputs):
            what = f"Case {case.name!r}: the inputs function"
            require_provided(case.inputs, [*common, "seed"], what, "Add it to dims or grid, or give it a default.")


def _table(name: str, given: object) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(key, str) and key.isidentifier() for key in given):
        raise InvalidArgument(f"{name}={given!r} must be a dict whose keys could be parameter names.")
    return given


def _listed(name: str, given: object, kind: type) -> list[Any]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise InvalidArgument(f"{name} must be a list, not a {type(given).__name__}. Put it in [ ].")
    items = list(itertools.islice(given, limit("items") + 1))
    require_within("items", len(items), f"{name} has {len(items):,} entries or more", _FEWER_ITEMS)
    if not items:
        raise InvalidArgument(f"The suite has no {name}, so it would check nothing. Add at least one.")
    for item in items:
        if not isinstance(item, kind):
            raise InvalidArgument(f"{name} holds {item!r}, but each entry must be a {kind.__name__} instance.")
    return items


def _require_unique(what: str, names: Iterable[str], fix: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InvalidArgument(f"Duplicate names: {count} {what} {name!r}. {fix}")
