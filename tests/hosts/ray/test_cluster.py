"""A real local Ray Serve deployment. `make test-ray` runs this file, which `make test` does not collect."""

import array
import asyncio
import contextlib
import gc
import os
import sys
import tempfile
import time
import weakref
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from radixlib.gateway import prompt_of
from tests.support.manual import samples_titled
from tests.support.redis_server import RedisServer

PATIENCE = 180

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")


@pytest.fixture(scope="module")
def serve():
    """Ray's defaults use the machine's outside address and probe cloud metadata addresses. These settings do not."""
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S", "5")  # on a busy machine, slow is not full
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, sys.path)))
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("RAY_TMPDIR", home)  # nor does it find and join a cluster that is running already
        import ray
        from ray import serve

        ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
        try:
            serve.start(proxy_location="Disabled")
            yield serve
            serve.shutdown()
        finally:
            ray.shutdown()


@pytest.fixture(scope="module")
def handle(serve):
    from ray.serve.config import RequestRouterConfig

    config = RequestRouterConfig(
        request_router_class="radixlib.integrations.ray_serve.RadixRequestRouter",
        request_router_kwargs={"policy": {"name": "least_delay"}, "capacity": 1_000_000, "seed": 0},
    )

    @serve.deployment(
        num_replicas=3,
        max_ongoing_requests=4,
        request_router_config=config,
        health_check_period_s=1,
        ray_actor_options={"num_cpus": 0},
    )
    class Model:
        async def __call__(self, body, seconds=0):
            await asyncio.sleep(seconds)
            if isinstance(body, str) and body == "raise":
                raise ValueError("from the model")
            return serve.get_replica_context().replica_id.unique_id

        async def stream(self, body):
            for _ in range(2):
                yield serve.get_replica_context().replica_id.unique_id
                await asyncio.sleep(1)

        @serve.multiplexed(max_num_models_per_replica=8)
        async def load_adapter(self, name):
            return name

        async def with_adapter(self, body):
            await self.load_adapter(serve.get_multiplexed_model_id())
            return serve.get_replica_context().replica_id.unique_id

        def crash(self, body):
            os._exit(1)

    handle = serve.run(Model.bind(), route_prefix=None)
    handle.remote("").result()
    until(lambda: len(router_of(handle).workers) == 3)
    return handle


@pytest.fixture(autouse=True)
def loads_return_to_zero(handle):
    yield
    until(lambda: load(handle) == 0)


def request_router_of(handle):
    return handle._router._asyncio_router.request_router


def router_of(handle):
    return request_router_of(handle).router


def load(handle):
    return sum(worker.load for worker in router_of(handle).workers)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def chat(topic, turns):
    return {"messages": [{"role": "user", "content": f"{topic}, turn {turn}. " * 500} for turn in range(turns)]}


def together(handle, bodies, seconds):
    return [response.result(timeout_s=PATIENCE) for response in [handle.remote(body, seconds) for body in bodies]]


def test_new_conversations_spread_and_later_turns_stay(handle):
    homes = together(handle, [chat(topic, 1) for topic in range(9)], 1)
    assert sorted(Counter(homes).values()) == [3, 3, 3]
    for turns in (2, 3):
        for topic in reversed(range(9)):
            assert handle.remote(chat(topic, turns)).result() == homes[topic]


def test_the_prompt_may_be_text_tokens_or_an_object(handle):
    import pydantic

    class Body(pydantic.BaseModel):
        messages: list[dict[str, str]]
        tools: None = None

    bodies = [(chat(kind.__name__, 1), kind(**chat(kind.__name__, 2))) for kind in (Body, SimpleNamespace)]
    for first, later in [("text " * 900,) * 2, (list(range(900)),) * 2, *bodies]:
        home = handle.remote(first).result()
        assert {handle.remote(body=later).result() for _ in range(6)} == {home}


def test_token_ids_may_be_an_array(handle):
    ids = range(50_000, 50_900)
    home = handle.remote(list(ids)).result()
    assert {handle.remote(later).result() for later in [np.array(ids), array.array("I", ids)] * 3} == {home}


def test_the_calls_that_one_ingress_request_makes_are_routed_each_by_its_own_prompt(serve, handle):
    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Ingress:
        async def __call__(self, bodies, seconds):
            return await asyncio.gather(*[handle.remote(body, seconds) for body in bodies])

    ingress = serve.run(Ingress.bind(), name="ingress", route_prefix=None)
    topics = [f"{number} of a fan" for number in range(6)]
    homes = ingress.remote([chat(topic, 1) for topic in topics], 1).result(timeout_s=PATIENCE)
    assert sorted(Counter(homes).values()) == [2, 2, 2]
    assert ingress.remote([chat(topic, 2) for topic in topics[::-1]], 0).result(timeout_s=PATIENCE) == homes[::-1]
    assert len(ingress.remote([chat("crowd", 1)] * 30, 0.1).result(timeout_s=PATIENCE)) == 30
    serve.delete("ingress")


def test_finished_requests_for_a_multiplexed_model_are_not_kept(handle, monkeypatch):
    requests = []
    monkeypatch.setattr(request_router_of(handle), "prompt_of", lambda one: requests.append(weakref.ref(one)) or "")
    for _ in range(5):
        handle.options(multiplexed_model_id="adapter").remote("hi").result(timeout_s=PATIENCE)
    gc.collect()
    assert len(requests) == 5
    assert not any(request() for request in requests[:-1])


def test_a_request_goes_where_its_adapter_is_whoever_had_it_loaded(serve, handle):
    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Stranger:
        async def __call__(self, adapter):
            return await handle.options(multiplexed_model_id=adapter).with_adapter.remote("hi")

    stranger = serve.run(Stranger.bind(), name="stranger", route_prefix=None)
    homes = {adapter: stranger.remote(adapter).result(timeout_s=PATIENCE) for adapter in ("sql", "law", "med")}
    until(lambda: all(adapter in router_of(handle).worker(home).adapters for adapter, home in homes.items()))
    for topic in range(4):
        for adapter, home in homes.items():
            response = handle.options(multiplexed_model_id=adapter).with_adapter.remote(f"Question {topic}")
            assert response.result(timeout_s=PATIENCE) == home
    serve.delete("stranger")


def test_the_end_of_a_request_looks_at_none_that_wait(handle):
    request_router, looked_at = request_router_of(handle), []
    responses = [handle.remote(chat(topic, 1), 600) for topic in range(16)]  # 12 run, and 4 wait
    until(lambda: load(handle) >= 12 and len(request_router._attempts) == 4)

    async def complete_another():
        for attempts in request_router._attempts.values():
            attempts.request = lambda request=attempts.request: looked_at.append(1) or request()
        for replica_id in request_router.curr_replicas:
            request_router.on_request_completed(replica_id, "another")
        return len(looked_at)

    looks = asyncio.run_coroutine_threadsafe(complete_another(), request_router._event_loop).result(PATIENCE)
    for response in responses:
        response.cancel()
    assert looks == 0
    until(lambda: gc.collect() >= 0 and not request_router._routed)


def test_the_routers_of_two_processes_share_prompts_and_load(serve):
    from ray.serve.config import RequestRouterConfig

    with RedisServer() as redis:
        config = RequestRouterConfig(
            request_router_class="radixlib.integrations.ray_serve.RadixRequestRouter",
            request_router_kwargs={"sync": redis.url},
        )

        @serve.deployment(num_replicas=3, request_router_config=config, ray_actor_options={"num_cpus": 0})
        class Shared:
            async def __call__(self, body, seconds=0):
                await asyncio.sleep(seconds)
                return serve.get_replica_context().replica_id.unique_id

        @serve.deployment(ray_actor_options={"num_cpus": 0})
        class Front:
            def __init__(self, shared):
                self.shared = shared

            async def __call__(self, body, seconds=0):
                return await self.shared.remote(body, seconds)

        front = serve.run(Front.bind(Shared.bind()), name="synced", route_prefix=None)
        homes = together(front, [chat(topic, 1) for topic in range(6)], 1)
        direct = serve.get_deployment_handle("Shared", "synced")  # its router starts late, and warms up from Redis
        direct.remote("").result(timeout_s=PATIENCE)
        for topic, home in enumerate(homes):  # Ray hands over a result before it tells the router that it has ended
            known = prompt_of(chat(topic, 1))
            until(lambda known=known: router_of(direct).explain(known)[0].matched > 1000 and load(direct) == 0)
            assert direct.remote(chat(topic, 2)).result(timeout_s=PATIENCE) == home
        until(lambda: load(direct) == 0)
        response = front.remote(chat("slow", 1), 600)
        until(lambda: load(direct) == 1)
        response.cancel()
        until(lambda: load(direct) == 0)
        assert redis.client.exists("{radixlib:synced:Shared}:updates")
        serve.delete("synced")


def test_an_error_in_routing_reaches_the_caller(handle, monkeypatch):
    monkeypatch.setattr(request_router_of(handle), "prompt_of", lambda request: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        handle.remote("hi").result(timeout_s=PATIENCE)


def test_full_replicas_pass_requests_on_and_make_the_rest_wait(handle):
    assert len(set(together(handle, [chat("popular", 4)] * 30, 0.3))) == 3


def test_a_route_lasts_as_long_as_its_stream(handle):
    stream = handle.options(method_name="stream", stream=True).remote(chat("streamed", 1))
    replica = next(stream)
    assert router_of(handle).worker(replica).load == 1
    assert list(stream) == [replica]


def test_errors_and_cancellations_release_their_routes(handle):
    with pytest.raises(Exception, match="from the model"):
        handle.remote("raise").result()
    assert handle.remote({"messages": 5}).result()
    responses = [handle.remote(chat(topic, 1), 600) for topic in range(20)]  # 12 run, and 8 wait
    until(lambda: load(handle) >= 12)
    for response in responses:
        response.cancel()


def test_a_cancellation_just_after_the_choice_takes_the_route_back(handle):
    from ray.serve.request_router import PendingRequest

    request_router, body = request_router_of(handle), chat("cancelled", 1)

    async def cancel_once_chosen():
        metadata = SimpleNamespace(request_id="1", internal_request_id="1", multiplexed_model_id="", session_id="")
        request = PendingRequest([body], {}, metadata)
        request.future.add_done_callback(lambda _: choosing.cancel())
        choosing = asyncio.create_task(request_router._choose_replica_for_request(request))
        await asyncio.wait([choosing])
        return choosing.cancelled(), request.future.cancelled(), load(handle)

    outcome = asyncio.run_coroutine_threadsafe(cancel_once_chosen(), request_router._event_loop).result(PATIENCE)
    assert outcome == (True, False, 0)


def test_a_lost_replica_is_replaced_and_the_others_keep_their_conversations(handle):
    topics = [f"lasting {number}" for number in range(6)]
    homes = dict(zip(topics, together(handle, [chat(topic, 1) for topic in topics], 1), strict=True))
    lost = homes[topics[0]]
    until(lambda: load(handle) == 0)
    with contextlib.suppress(Exception):
        handle.crash.remote(chat(topics[0], 1)).result(timeout_s=10)
    until(lambda: lost not in {worker.url for worker in router_of(handle).workers})
    for topic, home in homes.items():
        replica = handle.remote(chat(topic, 2)).result(timeout_s=PATIENCE)
        assert replica == home if home != lost else replica != lost
    until(lambda: len({worker.url for worker in router_of(handle).workers} - {lost}) == 3)
    assert len(set(together(handle, [chat(f"new {number}", 1) for number in range(6)], 1)) - {lost}) == 3


@pytest.mark.parametrize("sample", samples_titled("needs Ray"), ids=len)
def test_the_sample_in_the_manual(serve, sample):
    names = {"__name__": "sample"}
    exec(sample.replace("serve.run(Model.bind(),", "serve.run(Model.bind(), name='sample',"), names)
    assert names["answer"] == "Hello"
    serve.delete("sample")
