from typing import final

@final
class Session: ...
