from typing import final

from typing_extensions import Buffer

@final
class DoneScanner:
    def __init__(self) -> None: ...
    def feed(self, chunk: Buffer, /) -> bool: ...
