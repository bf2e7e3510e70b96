from typing import final

@final
class Mutex: ...
