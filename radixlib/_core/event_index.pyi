from typing import final

@final
class HeldBlocks: ...
