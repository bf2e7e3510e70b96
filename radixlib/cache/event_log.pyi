from typing import final

from radixlib.cache.store import Layer

@final
class EventLog(Layer): ...
