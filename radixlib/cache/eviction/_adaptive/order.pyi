from typing import final

from radixlib.cache._store.store import Order

@final
class AdaptiveOrder(Order): ...
