import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from radixlib import CacheManager, RadixCache, Router
from radixlib.integrations.prometheus import CacheCollector, RouterCollector


def scrape(collector):
    """By name and worker, as a Prometheus server would read them."""
    registry = CollectorRegistry()
    registry.register(collector)
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {(one.name, one.labels.get("worker")): one for family in families for one in family.samples}


def test_a_routers_totals_and_each_workers_predicted_and_actual_hits():
    router = Router()
    router.add_worker("a", model="m")
    router.route(range(128), model="m").release()
    with router.route(range(256), model="m") as route:
        route.first_token(cached_tokens=64)
        samples = scrape(RouterCollector(router))
    expected = {"routes_total": 2, "load": 1, "reported_matched_tokens_total": 128, "cached_tokens_total": 64}
    assert {name: samples[f"radixlib_worker_{name}", "a"].value for name in expected} == expected
    assert samples["radixlib_router_input_tokens_total", None].value == 384
    assert samples["radixlib_worker_info", "a"].labels == {
        "worker": "a",
        "role": "regular",
        "model": "m",
        "state": "ready",
    }


def test_series_are_bounded_whatever_the_traffic_and_the_fleet():
    router = Router()
    collector = RouterCollector(router, max_workers=2)
    for url in "ab":
        router.add_worker(url)
    few = scrape(collector).keys()
    for number in range(50):
        router.add_worker(f"worker-{number}")
        router.route("hi", model=f"model-{number}", namespace=number, routing_key=str(number)).release()
    samples = scrape(collector)
    assert samples.keys() == few
    assert samples["radixlib_router_workers", None].value == 52


def test_a_url_stays_text_and_loses_its_password():
    router, odd = Router(), 'a"} 1\\nfake{b="'
    for url in [odd, "http://user:s3cret@host:1@2", "http://host:1@3"]:
        router.add_worker(url)
    assert {url for _, url in scrape(RouterCollector(router))} == {None, odd, "http://host:1@2", "http://host:1@3"}


def test_a_caches_counters_and_a_managers_pool():
    cache, manager = RadixCache(), CacheManager(100)
    cache.insert([1, 2, 3], [0, 1, 2])
    cache.match_prefix([1, 2, 9])
    samples = scrape(CacheCollector(cache, prefix="draft"))
    assert [samples[f"draft_cache_{name}", None].value for name in ["hit_tokens_total", "evictable_tokens"]] == [2, 3]
    with manager.acquire(range(10)):
        assert scrape(CacheCollector(manager))["radixlib_cache_free_tokens", None].value == 90


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="router must be a Router"):
        RouterCollector(RadixCache())
    with pytest.raises(TypeError, match="cache must be a RadixCache"):
        CacheCollector(Router())
    with pytest.raises(ValueError, match="prefix must be"):
        RouterCollector(Router(), prefix="a b")
