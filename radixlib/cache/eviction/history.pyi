from typing import final

@final
class History: ...
