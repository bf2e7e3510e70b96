from typing import final

@final
class Heap: ...
