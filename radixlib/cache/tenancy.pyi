from typing import final

@final
class Tenancy: ...
