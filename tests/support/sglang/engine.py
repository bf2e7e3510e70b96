"""SGLang's real scheduler in this process, over a fake worker."""

import gc
import json
import tempfile
from array import array
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch

import tests.support.sglang.cpu_kernels  # noqa: F401

# isort: split
from sglang.srt import runtime_context
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.distributed.parallel_state import destroy_distributed_environment, destroy_model_parallel
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.io_struct import AbortReq, BatchTokenIDOutput, TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.ipc_channels import SchedulerIpcChannels
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache import kv_cache_builder
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, prepare_server_args

from tests.support.sglang.flags import CPU_FLAGS
from tests.support.sglang.models import DENSE

load_plugins()
gc.freeze()  # or each scheduler's start would walk all of SGLang's modules several times


@dataclass
class Request:
    prompt: list[int] | array
    answer_len: int
    options: dict = field(default_factory=dict)  # of SGLang's request
    abort_after: int | None = None  # steps of the scheduler


@dataclass
class Reply:
    answer: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    retractions: int = 0
    aborted: bool = False


@cache
def _folder_with(config):
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "config.json").write_text(config)
    return folder


def publish(flags, model=DENSE, weights=None):
    """Make these launch flags the process's settings. Without a folder of `weights`, the model only sizes the pools."""
    source = [str(weights)] if weights else [_folder_with(json.dumps(model.config)).name, "--load-format", "dummy"]
    flags = f"{CPU_FLAGS} --skip-tokenizer-init --random-seed 0 --log-level error {model.flags} {flags}"
    arguments = prepare_server_args(["--model-path", *source, *flags.split()])
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0))
    return arguments


def change_cache_params(monkeypatch, **changes):
    """Build the next caches with settings that the flags cannot give without a real model, such as EAGLE's keys."""
    monkeypatch.setattr(kv_cache_builder, "CacheInitParams", lambda **params: CacheInitParams(**params | changes))


def as_on_a_gpu(monkeypatch):
    """There, states are saved at the ends of pages. The fake worker needs no kernel for that."""
    monkeypatch.setattr(mamba_hook, "_platform_supports_mamba_cache_extra_buffer", lambda: True, raising=False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    new_tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda *values, pin_memory=False, **options: new_tensor(*values, **options))


class LocalScheduler(Scheduler):
    """It calls `receive` and `send` where SGLang's has sockets."""

    def __init__(self, arguments, receive, send):
        self._receive, self._sender = receive, SimpleNamespace(send_output=send)
        super().__init__(arguments, PortArgs.init_new(arguments))

    def init_ipc_channels(self, port_args):
        self.recv_from_tokenizer = self.load_snapshot_writer = None
        channels = dict.fromkeys(channel.name for channel in fields(SchedulerIpcChannels))
        channels |= {"send_to_tokenizer": self._sender, "send_to_detokenizer": self._sender}
        self.ipc_channels = SchedulerIpcChannels(**channels)

    def init_request_receiver(self):
        self.request_receiver = SimpleNamespace(
            recv_requests=self._receive, has_pending=lambda: False, wait_for_progress=lambda: None
        )


class Engine:
    """One scheduler. Settings are global in SGLang, so only the engine made last may run.

    `forward(batch)` gives each request's next token. `after_step()` is called between the steps. `options` has what
    the client sent with each request, by its id. With `weights`, the real model runs instead.
    """

    def __init__(self, flags, model=DENSE, weights=None):
        destroy_model_parallel()
        destroy_distributed_environment()
        runtime_context.get_resources().expert_location_metadata = None  # which a model with experts has left
        self.scheduler = LocalScheduler(publish(flags, model, weights), self._receive, self._send)
        self.cache = self.scheduler.tree_cache
        self.forward = lambda batch: [1] * len(batch.reqs)
        self.after_step = lambda: None
        if weights is None:
            self.scheduler.tp_worker.forward_batch_generation = self._run_batch
        self._replies, self.options = [], {}

    def run(self, requests, *, at_once=1):
        """Each request's reply, from a client that keeps `at_once` of them open."""
        first = len(self._replies)
        self._coming, self._at_once, self._open, self._step = iter(requests), at_once, {}, 0
        self.scheduler.gracefully_exit = False
        self.scheduler.run_event_loop()
        return self._replies[first:]

    def _run_batch(self, batch, **_):
        logits = LogitsProcessorOutput(next_token_logits=None)
        return GenerationBatchResult(logits_output=logits, next_token_ids=torch.tensor(self.forward(batch)))

    def _receive(self, **_):
        self.after_step()
        self._step += 1
        messages = [AbortReq(rid=rid) for rid, abort_at in self._open.items() if abort_at == self._step]
        while len(self._open) < self._at_once and (request := next(self._coming, None)):
            rid = f"{len(self._replies):08}"  # an abort takes all ids that begin with its own
            self._replies.append(Reply())
            self.options[rid] = request.options
            self._open[rid] = request.abort_after and self._step + request.abort_after
            messages.append(tokenized(rid, request))
        # One more pass follows, in which the idle scheduler checks its pools for leaks.
        self.scheduler.gracefully_exit = not self._open and self.scheduler.is_fully_idle()
        return messages

    def _send(self, output, recv_obj=None):
        if isinstance(output, AbortReq):
            self._replies[int(output.rid)].aborted = True
            del self._open[output.rid]
        elif isinstance(output, BatchTokenIDOutput):
            for index, rid in enumerate(output.rids):
                reply = self._replies[int(rid)]
                answer, reply.cached_tokens, reply.retractions = _progress(output, index)
                reply.answer += answer
                if reason := output.finished_reasons[index]:
                    reply.aborted = reason["type"] == "abort"
                    del self._open[rid]


def _progress(output, index):
    """A request's new tokens, and at its end its cached tokens and retractions."""
    if not hasattr(output, "output_ids_flat"):  # before 1.0
        return output.output_ids[index], output.cached_tokens[index], output.retraction_counts[index]
    answer = output.output_ids_flat[slice(*output.output_ids_offsets[index : index + 2])]
    if not output.finished_reasons[index]:
        return answer, 0, 0
    return answer, output.request_stats[index].cached_tokens, output.request_stats[index].retraction_count


def sampling(answer_len, **options):
    params = SamplingParams(max_new_tokens=answer_len, **{"temperature": 0, "ignore_eos": True} | options)
    params.normalize(None)
    return params


def tokenized(rid, request):
    parts = dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob"))
    parts |= {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0, "stream": False}
    parts |= {"input_ids": array("q", request.prompt), "sampling_params": sampling(request.answer_len)}
    return TokenizedGenerateReqInput(rid=rid, **parts | request.options)
