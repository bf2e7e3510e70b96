from typing import final

from radixlib.cache.store import Order

@final
class LearnedOrder(Order): ...
