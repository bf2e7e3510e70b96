"""The decode side of a split pool, shaped after vLLM's NIXL connector. A `FakeEngine` delivers the KV."""

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA

CONFIG = KVTransferConfig(kv_connector="RemotePrefill", kv_connector_module_path=__name__, kv_role="kv_consumer")


def remote():
    """The sampling options of a request whose prompt another engine has computed."""
    return {"extra_args": {"kv_transfer_params": {"do_remote_prefill": True}}}


class RemotePrefill(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.loads, self.paused, self._local = [], False, {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if not (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return 0, False
        self._local[request.request_id] = num_computed_tokens
        tokens = max(0, request.num_prompt_tokens - 1 - num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if request.kv_transfer_params:
            request.kv_transfer_params["do_remote_prefill"] = False
        if num_external_tokens:
            start = self._local.pop(request.request_id)
            self.loads.append((request, blocks.get_block_ids(), start, start + num_external_tokens))

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = None  # the worker's side
