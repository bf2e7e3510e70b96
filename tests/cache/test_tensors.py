"""torch's CPU tensors, which are read in place. `make engine-check` has torch; elsewhere these are skipped."""

import pytest

from radixlib import CacheManager, RadixCache

torch = pytest.importorskip("torch")

IDS = [3, 5, 7, 9, 11]
FORMS = {
    **{name: torch.tensor(IDS, dtype=getattr(torch, name)) for name in ("int16", "int32", "int64", "uint32", "uint64")},
    "slice": torch.tensor([0, *IDS, 0])[1:-1],
    "strided": torch.tensor(IDS).repeat_interleave(2)[::2],
    "subclass": torch.tensor(IDS).as_subclass(type("Subclass", (torch.Tensor,), {})),
}


@pytest.mark.parametrize("ids", FORMS.values(), ids=FORMS)
def test_every_form_reads_alike(ids):
    cache = RadixCache()
    cache.insert(ids, ids)
    assert cache.match_prefix(ids).slots.tolist() == cache.match_prefix(IDS).slots.tolist() == IDS
    with CacheManager(16).acquire(ids) as lease:
        lease.extend(ids[:0])
        assert lease.length == 5


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_tensor_does_not_go_through_numpy(dtype, monkeypatch):
    monkeypatch.delattr(torch.Tensor, "__array__")
    ids = torch.tensor(IDS, dtype=dtype)
    assert RadixCache().insert(ids, ids).node.slots.tolist() == IDS


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (torch.tensor([1, -1]), ValueError, r"\[1\].*-1"),
        (torch.tensor([1, -1], dtype=torch.int32), ValueError, r"\[1\].*-1"),
        (torch.tensor([1, 2**32]), ValueError, r"\[1\].*4294967296"),
        (torch.tensor([1.0, 2.0]), TypeError, "float32"),
        (torch.tensor([[1, 2]]), ValueError, r"\(1, 2\)"),
        (torch.tensor(1), ValueError, "dimension"),
        (torch.tensor([1, 2], device="meta"), TypeError, "CPU"),
        (torch.tensor([1, 2]).to_sparse(), TypeError, "CPU"),
    ],
)
def test_bad_tensors(ids, error, message):
    cache = RadixCache()
    for name, call in ("tokens", lambda: cache.insert(ids, [0, 1])), ("slots", lambda: cache.insert([1, 2], ids)):
        with pytest.raises(error, match=f"^{name}.*{message}"):
            call()
    assert cache.total_size == 0
