"""A target for tagged events that fit their routes only by chance."""

from radixlib import Router
from radixlib.events import AllBlocksCleared, BlockRemoved, BlockStored, EventsMissed
from tests.fuzz.choices import Choices
from tests.fuzz.targets import target

TAGS = ["a", "b", "c", None]


def stored(choices):
    count, size = choices.randint(1, 6), choices.choice([1, 2, 2, 16])
    first = choices.randrange(12)
    parent = choices.choice([None, first - 1 if first else None, choices.randrange(12)])
    tokens = [choices.randrange(2)] * (count * size)
    kind = {"tier": choices.choice(["gpu", "gpu", "gpu", "cpu", "external"]), "session_id": choices.choice(TAGS)}
    return BlockStored(range(first, first + count), parent, tokens, size, **kind)


def any_event(choices):
    removed = BlockRemoved([choices.randrange(18)], tier=choices.choice(["gpu", "gpu", "cpu"]))
    return choices.choice([stored(choices)] * 12 + [removed] * 6 + [EventsMissed(), AllBlocksCleared()])


@target()
def links(data):
    """No prediction is out of its prompt's bounds, and the indexes stay whole."""
    choices, now, routes = Choices(data), [0], []
    policy = {"name": "least_delay", "block_size": choices.choice([1, 2, 2])}
    replicas = [Router(policy, clock=lambda: now[0], chars_per_token=1, replica=name) for name in "xy"]
    for router in replicas:
        router.add_worker("w", capacity=choices.choice([20, 10**6]))
        router.apply_events("w", [EventsMissed()])
    for _ in range(min(len(data), 300)):
        router, step = choices.choice(replicas), choices.randrange(8)
        count = choices.choice([None, choices.randrange(40), 2**40])
        if step < 2:
            text = "".join(choices.choice(["xx", "xy", "z", "q" * 64]) for _ in range(choices.randrange(9)))
            routes.append(route := router.route(text, session_id=choices.choice(TAGS)))
            assert 0 <= route.matched_tokens <= route.num_tokens
        elif step < 5:
            router.apply_events("w", [any_event(choices) for _ in range(choices.randint(1, 3))])
        elif step == 5 and routes:
            choices.choice(routes).first_token(prompt_tokens=count)
        elif step == 6 and routes:
            route = routes.pop(choices.randrange(len(routes)))
            route.release(choices.choice([None, 4]), prompt_tokens=count) if choices.randrange(4) else route.cancel()
        else:
            now[0] += choices.randrange(3)
            replicas[router is replicas[0]].apply_updates(router.take_updates())
        router.check()
