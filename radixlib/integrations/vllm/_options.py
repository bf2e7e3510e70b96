"""The plug-in's options."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from radixlib import ConfigError, RadixCache
from radixlib._specs import unknown_name

MANAGERS = ("advisor", "leases")
ORDERS = ("least_work", "fcfs")

USE_STOCK = "remove --scheduler-cls"
USE_ADVISOR = 'set "manager" to "advisor"'


@dataclass(frozen=True)
class Options:
    eviction: Any = "adaptive"
    manager: str = "advisor"
    order: str = "least_work"

    @classmethod
    def read(cls, additional_config: object) -> "Options":
        given = additional_config.get("radixlib", {}) if isinstance(additional_config, Mapping) else {}
        if not isinstance(given, Mapping):
            raise ConfigError(f'"radixlib" in --additional-config must be like {{"eviction": "lru"}}, not {given!r}')
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                raise unknown_name("radixlib option", name, known)
        options = cls(**given)
        if options.manager not in MANAGERS:
            raise unknown_name("radixlib manager", options.manager, MANAGERS)
        if options.order not in ORDERS:
            raise unknown_name("radixlib order", options.order, ORDERS)
        try:
            RadixCache(eviction=options.eviction)
        except TypeError as error:
            raise ConfigError(str(error)) from None
        return options

    def __str__(self) -> str:
        return f"manager={self.manager}, eviction={self.eviction}, order={self.order}"
