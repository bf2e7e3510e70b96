from typing import final

@final
class Holdings: ...

@final
class Matches: ...
