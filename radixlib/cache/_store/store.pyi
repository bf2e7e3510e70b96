from typing import final

from typing_extensions import disjoint_base

@disjoint_base
class Layer: ...

@disjoint_base
class Order(Layer): ...

@final
class Store: ...
