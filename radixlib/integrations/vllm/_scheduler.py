"""The class that vLLM is pointed at."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from radixlib.integrations.vllm._options import Options
from radixlib.integrations.vllm._requests import logger
from radixlib.integrations.vllm._support import check_configuration, check_groups


class RadixScheduler(Scheduler):  # type: ignore[misc]
    """vLLM's scheduler, with radixlib deciding what the prefix cache keeps and which prompt is computed next.

    It takes the arguments of vLLM's own. The options are in vLLM's `additional_config`, under `"radixlib"`: `eviction`
    is a policy spec (`"adaptive"`), `manager` is `"advisor"` or `"leases"`, and `order` is `"least_work"` or `"fcfs"`.
    The first of each is the default. The instance is an `AsyncScheduler` if the configuration asks for one. A release,
    model or feature that is not supported raises `ConfigError`.
    """

    skips_block_hashes = False
    """Whether the engine may leave out vLLM's hashing of blocks, because nothing would read the hashes."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "RadixScheduler":
        # Naming a scheduler class bypasses vLLM's own choice between the two.
        if vllm_config.scheduler_config.async_scheduling and not issubclass(cls, AsyncScheduler):
            cls = type(f"Async{cls.__name__}", (cls, AsyncScheduler), {})
        return object.__new__(cls)

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        options = check_configuration(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)
        try:
            self._plug_in(options)
        except BaseException:
            self.shutdown()  # its event publisher has a thread and a socket by now
            raise
        if self.cache_config.enable_prefix_caching:
            logger.info("%s manages the prefix cache: %s", type(self).__name__, options)
        else:
            logger.warning("radixlib has no prefix cache to manage; add --enable-prefix-caching")

    def _plug_in(self, options: Options) -> None:
        # Imported after the checks, since other releases lack what these modules import.
        from radixlib.integrations.vllm._advisor import Advisor
        from radixlib.integrations.vllm._endings import Endings
        from radixlib.integrations.vllm._order import LeastWorkFirst

        stock = self.kv_cache_manager
        check_groups(stock, options.manager)
        endings = Endings(getattr(self.structured_output_manager, "tokenizer", None))
        if options.manager == "leases":
            from radixlib.integrations.vllm._hashing import let_engines_skip_hashing
            from radixlib.integrations.vllm._leases import LeaseManager

            self.kv_cache_manager: Any = LeaseManager(stock, options.eviction, endings)
            if hasattr(self, "prefill_estimator"):  # from 0.36; it was built around the stock manager
                self.prefill_estimator.kv_cache_manager = self.kv_cache_manager
            self.skips_block_hashes = not self.enable_kv_cache_events
            let_engines_skip_hashing()
        elif stock.enable_caching and stock.coordinator.single_type_managers:
            self.advisor = Advisor(stock, options.eviction, endings)
        if options.order == "least_work":
            self.order = LeastWorkFirst(self)
