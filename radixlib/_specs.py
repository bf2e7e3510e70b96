"""Policy specs, shared by eviction and routing: a name, a mapping with options, or an instance."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

from radixlib.errors import ConfigError

Policy = TypeVar("Policy")
PolicyClass = TypeVar("PolicyClass", bound=type)


def fold_name(name: str) -> str:
    """The form in which names are compared: letter case, `-` and `_` do not count."""
    return name.lower().replace("-", "").replace("_", "")


def unknown_name(kind: str, name: object, known: Iterable[str]) -> ConfigError:
    """An error that names the misspelling, suggests the nearest name and lists them all."""
    by_folded = {fold_name(candidate): candidate for candidate in sorted(known)}
    nearest = difflib.get_close_matches(fold_name(str(name)), by_folded, n=1)
    hint = f"; did you mean {by_folded[nearest[0]]!r}?" if nearest else "."
    return ConfigError(f"unknown {kind} {name!r}{hint} Known: {', '.join(by_folded.values()) or 'none'}")


class PolicyCatalog(Generic[Policy]):
    """The named subclasses of one policy base class."""

    def __init__(self, kind: str, base: type[Policy]) -> None:
        self._kind = kind
        self._base = base
        self._entries: dict[str, tuple[str, type[Policy]]] = {}

    def __contains__(self, name: str) -> bool:
        return fold_name(name) in self._entries

    def names(self) -> list[str]:
        return sorted(name for name, _ in list(self._entries.values()))

    def register(self, name: str) -> Callable[[PolicyClass], PolicyClass]:
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {name!r}")
        if not fold_name(name):
            raise ValueError(f"name must have a letter or digit, not {name!r}")

        def decorate(cls: PolicyClass) -> PolicyClass:
            if self._base not in getattr(cls, "__mro__", ()):
                raise TypeError(f"{self._kind} {name!r} must be a subclass of {self._base.__name__}, not {cls!r}")
            _, holder = self._entries.setdefault(fold_name(name), (name, cls))
            # A module that is reloaded, or a notebook cell that runs again, redefines its own class.
            if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
                raise ConfigError(f"{self._kind} name {name!r} is taken by {holder.__module__}.{holder.__qualname__}")
            self._entries[fold_name(name)] = (name, cls)
            return cls

        return decorate

    def find(self, name: str) -> type[Policy]:
        if name not in self:
            raise unknown_name(self._kind, name, self.names())
        return self._entries[fold_name(name)][1]

    def build(self, spec: object) -> Policy:
        """The policy that `spec` describes. An instance is returned as it is."""
        if isinstance(spec, self._base):
            return spec
        if isinstance(spec, str):
            spec = {"name": spec}
        if not isinstance(spec, Mapping):
            raise TypeError(f"{self._kind} must be a name, a mapping or an instance of {self._base.__name__}: {spec!r}")
        options = dict(spec)
        name = options.pop("name", None)
        if not isinstance(name, str):
            raise ConfigError(f"{self._kind} {spec!r} needs a 'name', one of: {', '.join(self.names())}")
        cls = self.find(name)
        parameters = inspect.signature(cls).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            for option in options:
                if option not in parameters:
                    raise unknown_name(f"{name} option", option, parameters)
        try:
            return cls(**options)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{self._kind} {name!r}: {error}") from error
