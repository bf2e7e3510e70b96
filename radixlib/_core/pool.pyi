from typing import final

from typing_extensions import disjoint_base

@final
class Request: ...

@disjoint_base
class Selector: ...

@final
class Pool: ...
