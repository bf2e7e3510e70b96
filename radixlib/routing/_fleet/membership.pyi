from radixlib.routing._fleet.fleet import Fleet
from radixlib.routing._fleet.worker import Worker

def add_worker(
    fleet: Fleet,
    url: object,
    role: object,
    model: object,
    capacity: object,
    bootstrap_port: object,
    metadata: object,
    max_load: object,
) -> Worker: ...
def remove_worker(fleet: Fleet, url: object) -> Worker: ...
