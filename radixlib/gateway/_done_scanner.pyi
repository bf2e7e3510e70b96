from typing import final

from typing_extensions import Buffer

@final
class DoneScanner:
    """Finds the `data: [DONE]` line that ends one stream of server-sent events."""
    def feed(self, chunk: Buffer, /) -> bool:
        """Take the next bytes. True once the end line and its line break have arrived, and from then on."""
