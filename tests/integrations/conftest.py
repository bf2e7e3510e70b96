import pytest


@pytest.fixture
def context():
    import zmq

    with zmq.Context() as context:
        yield context


@pytest.fixture
def publisher(context):
    """Makes publishers, and closes them."""
    from tests.support.publisher import Publisher

    made = []

    def make(*arguments, **options):
        made.append(Publisher(context, *arguments, **options))
        return made[-1]

    yield make
    for one in made:
        one.close()
