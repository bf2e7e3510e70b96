"""SGLang.

In its hand-over, a prefill and a decode worker get the same request at once, with the prefill worker's address and a
random room in which the two meet. The KV goes directly between them.
"""

import math
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec
from yarl import URL

from radixlib import Worker
from radixlib.serve._messages import Headers, HttpError
from radixlib.serve._workers.engines.base import MAX_RANKS, Engine, EventPorts, Facts, Fetch, Rank, Reader, Setup

# SGLang can be set to take these over the body's fields, which would let a client send a worker to any host.
OVERRIDE_HEADERS = ("x-override-bootstrap-", "x-override-routed-", "x-override-disagg-")
MAX_CHOICES = 1024
DEFAULT_HOST_RATIO = 2
PROGRESS = ("total_prefill_uncached_tokens", "decode_moments", "num_used_tokens")
OPEN_REQUESTS = ("num_running_reqs", "num_waiting_reqs")
LOGPROBS = "input_token_logprobs"
BY_TOKEN = (LOGPROBS, "input_top_logprobs", "input_token_ids_logprobs")

Fields = dict[str, msgspec.Raw]
decode_fields, decode_answer = msgspec.json.Decoder(Fields).decode, msgspec.json.Decoder(Fields | list[Fields]).decode


class Sglang(Engine):
    name = "sglang"
    unsalted = "embeddings and scores, and before 1.0 for /v1/messages"

    def pages(self, *, is_in_use: bool) -> Sequence[Reader]:
        return [read_loads]

    async def read_setup(self, fetch: Fetch, facts: Facts) -> Facts:
        info = msgspec.json.decode(await fetch("/server_info") or b"{}")
        ports = {}
        if told := info.get("kv_events"):
            events, replay = int(told["endpoint_port_base"]), int(told.get("replay_endpoint_port_base", 0))
            for rank in range(min(int(told.get("dp_size", 1)), MAX_RANKS)):
                ports[rank] = EventPorts(events + rank, replay + rank if replay else None, str(told.get("topic") or ""))
        # With that option, each tag would open a session whose KV is kept. A release without it has no such field.
        return replace(facts, setup=Setup(ports, host_ratio_of(info), info.get("enable_session_radix_cache") is False))

    def tagged(self, facts: Facts, tag: str, path: str, body: Mapping[str, Any]) -> tuple[Headers, dict[str, Any]]:
        is_taken = facts.setup is not None and facts.setup.takes_tags and path != "/v1/messages"
        return [], {"session_id": tag} if is_taken and body.get("session_params") is None else {}

    def adapter_fields(self, base: str, adapter: str, path: str) -> dict[str, Any] | None:
        """It lists an adapter by its own name, but the base model answers to that."""
        if path == "/v1/responses":  # it takes an adapter's name there, and never applies it
            return None
        if not self.reads_lora_path(path) or (":" in adapter and path != "/generate"):
            return {"model": f"{base}:{adapter}"}
        return {"lora_path": adapter}

    def reads_lora_path(self, path: str) -> bool:
        return not path.startswith(("/v1/responses", "/v1/messages"))


async def read_loads(fetch: Fetch, facts: Facts) -> Facts:
    adapters = [card["id"] for card in facts.models if card.get("parent")]
    page = await fetch("/v1/loads?include=core")
    report = {"loads": []} if page is None else msgspec.json.decode(page)
    loads = {int(load.get("dp_rank") or 0): load for load in report["loads"]}
    ranks = [Rank() for _ in range(min(max(loads, default=-1) + 1, MAX_RANKS))]
    for number, load in loads.items():
        waiting = load.get("num_waiting_uncached_tokens")
        ranks[number] = Rank(
            int(load.get("max_total_num_tokens", 0)),
            None if waiting is None else float(waiting + load.get("num_unreceived_uncached_tokens", 0)),
            float(load.get("token_usage", 0)),
        )
    progress = [[load.get(name) for name in PROGRESS] for load in loads.values() if PROGRESS[0] in load]
    open_requests = sum(float(load.get(name) or 0) for load in loads.values() for name in OPEN_REQUESTS)
    facts = replace(
        facts, ranks=ranks, loaded_adapters=adapters, progress=progress or None, open_requests=open_requests
    )
    # Each of its HTTP processes has a start time of its own. But all had started by the time that the first answered.
    started = report.get("process_start_time")
    if started is not None and (facts.alive_at is None or float(started) > facts.alive_at):
        now = datetime.fromisoformat(report["timestamp"]).timestamp() if "timestamp" in report else time.time()
        return replace(facts, process=started, alive_at=max(now, float(started)))
    return facts


def host_ratio_of(info: Mapping[str, Any]) -> float:
    if not info.get("enable_hierarchical_cache") or info.get("hicache_host_memory_mode") == "buffer_only":
        return 0
    if gigabytes := info.get("hicache_size"):
        return float(1e9 * gigabytes / (2**30 * info["internal_states"][0]["memory_usage"]["kvcache"] or math.inf))
    return float(info.get("hicache_ratio") or DEFAULT_HOST_RATIO)


def rank_fields(path: str, rank: int) -> dict[str, Any]:
    """Its own route is the one that does not read the rank's header."""
    return {"routed_dp_rank": rank} if path == "/generate" else {}


def handover_fields(prefill: Worker, path: str, body: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """For the prefill worker's body, and for the decode worker's."""
    if path == "/v1/completions" and body.get("echo") and body.get("logprobs") is not None:
        raise HttpError(400, "SGLang's split pools give a prompt's log probabilities only on /generate")
    size = batch_size(path, body)
    rooms = [secrets.randbits(63) for _ in range(size or 1)]
    address = {"bootstrap_host": URL(prefill.base_url).host_subcomponent, "bootstrap_port": prefill.bootstrap_port}
    fields: dict[str, Any] = {**address, "bootstrap_room": rooms[0]}
    if size is not None:
        fields = {name: [value] * size for name, value in address.items()} | {"bootstrap_room": rooms}
    return fields, fields if prefill.rank is None else fields | {"disagg_prefill_dp_rank": prefill.rank}


def needs_prompt_logprobs(path: str, body: Mapping[str, Any]) -> bool:
    return path == "/generate" and bool(body.get("return_logprob"))


def batch_size(path: str, body: Mapping[str, Any]) -> int | None:
    """Each prompt of a batch meets in a room of its own, and so does each of a chat's `n` answers."""
    if path == "/v1/chat/completions":
        choices = body.get("n")
        if isinstance(choices, int) and choices > MAX_CHOICES:
            raise HttpError(400, f"n must be at most {MAX_CHOICES:,}")
        return choices if isinstance(choices, int) and choices > 1 else None
    for field in ("text", "input_ids", "prompt"):
        prompts = body.get(field)
        if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
            return len(prompts)
    return None


class PromptLogprobs:
    """Puts the prompt's log probabilities, which only the prefill worker knows, into the decode worker's answer.

    They can be megabytes, so they stay as the bytes that they came in.
    """

    def __init__(self, prefill_answer: bytes, is_stream: bool) -> None:
        self._is_stream = is_stream
        self._unfinished_line = b""
        documents = [line[5:] for line in prefill_answer.splitlines()] if is_stream else [prefill_answer]
        self._known = {index: info for document in documents for index, info in parse(document)[1].items()}

    def __call__(self, chunk: bytes) -> bytes:
        if not self._is_stream:
            return self._merge(chunk)
        *lines, self._unfinished_line = (self._unfinished_line + chunk).split(b"\n")
        return b"".join(line[:6] + self._merge(line[6:]) + b"\n" for line in lines)

    def _merge(self, document: bytes) -> bytes:
        answer, infos = parse(document)
        for index, info in infos.items():
            for name, known in self._known.get(index, {}).items():
                if name in BY_TOKEN and all(map(is_array, both := (known, info.get(name)))):
                    items = [bytes(array)[1:-1].strip() for array in both]
                    info[name] = msgspec.Raw(b"[%b]" % b",".join(filter(None, items)))
                elif name.startswith(BY_TOKEN):  # also the same figures in a flat form
                    info[name] = known
        return msgspec.json.encode(answer) if infos else document


def is_array(value: msgspec.Raw | None) -> bool:
    return value is not None and memoryview(value)[0] == ord("[")


def parse(document: bytes) -> tuple[Any, dict[int, Any]]:
    """An answer of `/generate`, and by its place in the batch each `meta_info` that has the prompt's figures."""
    try:
        answer: Any = decode_answer(document)
        infos = {}
        for place, one in enumerate(answer if isinstance(answer, list) else [answer]):
            one["meta_info"] = info = decode_fields(one["meta_info"])
            if is_array(info[LOGPROBS]):
                infos[msgspec.json.decode(one["index"]) if "index" in one else place] = info
        return answer, infos
    except (msgspec.DecodeError, KeyError, TypeError):
        return None, {}
