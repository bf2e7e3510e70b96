from typing import final

@final
class SlotPool: ...
