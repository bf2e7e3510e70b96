from typing import final

from radixlib.cache.store import Layer

@final
class States(Layer): ...
