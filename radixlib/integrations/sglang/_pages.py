"""Host-side names for the pages that the cache holds.

Which pages a request has is known only on the device, and reading that would wait for the running batch. So radixlib's
slots are numbers handed out here, and a table on the device says which page each stands for. Data only goes up.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.utils import is_pin_memory_available

Slots = NDArray[np.int32]


class PageTable:
    """A slot for each page of SGLang's pool: the free ones in a stack, and the others' pages on the device."""

    def __init__(self, allocator: Any) -> None:
        self._allocator = allocator
        self._page_size: int = allocator.page_size
        self.capacity: int = allocator.size // self._page_size
        self._device = torch.device(allocator.device)
        self._pinned: bool = is_pin_memory_available(allocator.device)
        # The first KV index of each slot's page, in the type of a request's row.
        self._starts = torch.zeros(self.capacity, dtype=torch.int32, device=self._device)
        self._within_page = torch.arange(self._page_size, device=self._device)
        self.clear()

    def clear(self) -> None:
        """Every slot is free again. The scheduler clears the allocator itself."""
        self._free = np.arange(self.capacity, dtype=np.int32)
        self._free_count = self.capacity

    def offer(self, count: int) -> Slots:
        """Free slots for a request's own pages, which stay free until `assign`. There are always enough."""
        return self._free[self._free_count - count : self._free_count]

    def assign(self, slots: Slots, first_indices: Any) -> None:
        """`slots`, a tail of the last offer, now stand for the pages that begin at these KV indices."""
        self._free_count -= len(slots)
        self._starts.scatter_(0, self._upload(slots), first_indices)

    def indices(self, slots: Slots) -> Any:
        """The KV index of each token in these pages, as an int64 tensor on the device."""
        starts = self._starts.index_select(0, self._upload(slots))
        return starts.long() if self._page_size == 1 else (starts.unsqueeze(1) + self._within_page).view(-1)

    def release(self, slots: Slots) -> None:
        """Give these slots' pages back to SGLang's allocator."""
        starts = self._starts.index_select(0, self._upload(slots)).long()
        self._allocator.free_page_ids(starts if self._page_size == 1 else starts.floor_divide_(self._page_size))
        self._free[self._free_count : self._free_count + len(slots)] = slots
        self._free_count += len(slots)

    def _upload(self, slots: Slots) -> Any:
        # A copy from ordinary memory would wait for the device; one from pinned memory is only queued.
        host = torch.from_numpy(slots)
        return host.pin_memory().to(self._device, non_blocking=True) if self._pinned else host.to(self._device)
