from typing import final

@final
class Hazards: ...
