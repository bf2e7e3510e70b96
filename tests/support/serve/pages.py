"""What each engine says about itself, cut down to the fields that are read. The recordings have the same."""

from datetime import UTC, datetime

NIXL_METRICS = 'vllm:nixl_bytes_transferred_count{engine="0",model_name="m"} 0.0\n'


def models(owner, *names, adapters=(), share_weights=True):
    root = {"root": names[0]} if share_weights else {}
    cards = [{"id": name, "object": "model", "owned_by": owner, "parent": None, **root} for name in names]
    cards += [{"id": name, "object": "model", "owned_by": owner, "parent": names[0]} for name in adapters]
    return {"/v1/models": {"object": "list", "data": cards}}


def vllm(*, model="m", ranks=1, started=None, served=0, size='kv_cache_size_tokens="4096"', adapters=(), uses=()):
    lines = ["# TYPE vllm:prompt_tokens_total counter", 'vllm:request_prompt_tokens_bucket{engine="9",le="1.0"} 0.0']
    for rank in range(ranks):
        lines += [
            f'vllm:cache_config_info{{block_size="16",engine="{rank}",{size}}} 1.0',
            f'vllm:kv_cache_usage_perc{{engine="{rank}",model_name="{model}"}} {0.25 * (rank + 1)}',
            f'vllm:prompt_tokens_total{{engine="{rank}",model_name="{model}"}} {served}',
            f'vllm:generation_tokens_total{{engine="{rank}",model_name="{model}"}} 0',
        ]
    for time, names in enumerate(uses):
        labels = f'max_lora="2",running_lora_adapters="{names}",waiting_lora_adapters=""'
        lines.append(f"vllm:lora_requests_info{{{labels}}} {1.7e9 + time}")
    lines += [f"process_start_time_seconds {started}"] if started else []
    return {**models("vllm", model, adapters=adapters), "/metrics": "\n".join(lines) + "\n"}


def nixl_ticket(request_id):
    remote = {"engine_id": "e", "request_id": request_id, "block_ids": [[1, 2]], "host": "127.0.0.1", "port": 5600}
    ticket = {f"remote_{name}": value for name, value in remote.items()}
    return ticket | {"do_remote_prefill": True, "do_remote_decode": False, "tp_size": 1, "transfer_mode": "pull"}


def sglang(*, model="m", ranks=1, started=1.0, waiting=0, served=0, adapters=()):
    loads = [
        {
            "dp_rank": rank,
            "max_total_num_tokens": 4096,
            "token_usage": 0.25 * (rank + 1),
            "num_waiting_uncached_tokens": waiting,
            "num_unreceived_uncached_tokens": 0,
            "total_prefill_uncached_tokens": served,
        }
        for rank in range(ranks)
    ]
    now = datetime.fromtimestamp(started + 0.5, UTC).isoformat()
    report = {"timestamp": now, "process_start_time": started, "loads": loads}
    return {**models("sglang", model, adapters=adapters), "/v1/loads": report}


def llama_cpp(*, model="m", started=1):
    props = {
        "default_generation_settings": {"n_ctx": 4096},
        "total_slots": 4,
        "endpoint_slots": True,
        "media_marker": f"<__media_{started}__>",
    }
    slots = [{"id": number, "is_processing": number == 0} for number in range(4)]
    return {**models("llamacpp", model), "/props": props, "/slots": slots}
