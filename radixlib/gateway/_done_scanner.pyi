from typing import final

from typing_extensions import Buffer

@final
class DoneScanner:
    def feed(self, chunk: Buffer, /) -> bool: ...
