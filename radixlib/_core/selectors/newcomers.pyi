from typing import final

@final
class Newcomers: ...
