from typing import final

@final
class Placements: ...
