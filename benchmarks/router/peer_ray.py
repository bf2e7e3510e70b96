"""Ray Serve's prefix tree: match a text and insert it. It is a plain class, so no cluster is started."""

from collections.abc import Sequence

from benchmarks.harness.measure import now
from benchmarks.harness.rows import Sample
from benchmarks.harness.workloads import CHARS_PER_TOKEN, ROUTER_WORKERS, WORKER_CAPACITY, router_workload


def match_and_insert(workers: Sequence[int]) -> Sample:
    """Record each prompt on the worker given for it. Evicting to capacity is not timed."""
    from ray.llm._internal.serve.routing_policies.prefix_aware.prefix_tree import PrefixTree

    tree = PrefixTree()
    tree.add_tenants([str(worker) for worker in range(ROUTER_WORKERS)], 0.0)
    workload, costs, hits = router_workload(), [], 0
    for second, (text, tenant) in enumerate(zip(workload.texts(), map(str, workers), strict=True)):
        start = now()
        matched, _ = tree.prefix_match(text)
        tree.insert(text, tenant, second)
        costs.append((now() - start) / 1e3)
        hits += len(matched)
        if (excess := tree.tenant_to_char_count[tenant] - WORKER_CAPACITY * CHARS_PER_TOKEN) > 0:
            tree.evict_tenant_by_lru(tenant, excess)
    return Sample(costs, workload.percent(hits / CHARS_PER_TOKEN))
