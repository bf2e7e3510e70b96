"""The settings of a host tier."""

from dataclasses import dataclass

from radixlib._core.arguments import brief, check_int
from radixlib._specs import fold_name, unknown_name

# The hit count from which a node is copied ahead of its eviction. With 0, only eviction copies it.
COPY_THRESHOLDS = {"write_through": 1, "write_through_selective": 2, "write_back": 0}


@dataclass(frozen=True)
class HostTier:
    """Host memory for `capacity` tokens of KV, in slots from 0 that the cache allots itself.

    `write_through` copies pages as they are inserted, `write_through_selective` once a second request has used them,
    and `write_back` when they are evicted from the device.
    """

    capacity: int
    write_policy: str = "write_through"

    def __post_init__(self) -> None:
        object.__setattr__(self, "capacity", check_int(self.capacity, "capacity", 1))
        if not isinstance(self.write_policy, str):
            raise TypeError(f"write_policy must be a str, not {brief(self.write_policy)}")
        for name in COPY_THRESHOLDS:
            if fold_name(name) == fold_name(self.write_policy):
                object.__setattr__(self, "write_policy", name)
                return
        raise unknown_name("write_policy", self.write_policy, COPY_THRESHOLDS)
