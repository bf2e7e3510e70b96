import json
import random
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from radixlib import EventError, EventIndex
from radixlib.events import AllBlocksCleared, BlockRemoved, BlockStored
from radixlib.integrations.kv_events import decode_batch, encode_batch

SAMPLES = Path(__file__).parent / "samples"
VERSIONS = ["sglang-0.5.10.post1", "sglang-1.0.1", "vllm-0.10.1", "vllm-0.35.0"]
TOKENS = [1, 200, 70000, 2**32 - 1, 5, 6, 7, 8]
pack = msgspec.msgpack.encode


def stored(**fields):
    required = {"block_hashes": [1, 2], "parent_block_hash": None, "token_ids": TOKENS, "block_size": 4}
    return {"type": "BlockStored", **required, "lora_id": None, **fields}


def decoded(*events):
    return decode_batch(pack([1.5, events, 0])).events


def index_of(*events):
    index = EventIndex()
    index.apply("a", decoded(*events))
    return index


@pytest.mark.parametrize("version", VERSIONS)
def test_samples_replay_to_their_stated_lengths(version):
    index, paths = EventIndex(), sorted((SAMPLES / version).glob("*.msgpack"))
    assert len(paths) >= 4
    for path in paths:
        sample, batch = json.loads(path.with_suffix(".json").read_text()), decode_batch(path.read_bytes())
        assert (batch.dp_rank, len(batch.events)) == (sample["dp_rank"], len(sample["events"]))
        index.apply("a", batch.events)
        index.check()
        if sample["gpu_tokens_matched_after"] is not None:
            assert index.match(sample["query"]).get("a", 0) == sample["gpu_tokens_matched_after"], path.name
        if "tiers" in path.name:
            assert index.match(sample["query"], tier="cpu") == {"a": 4}
        if "lora" in path.name:
            assert index.match(sample["query"], ("sql", None)) == {"a": 4}
        if "bigram" in path.name:
            assert index.match(sample["query"]) == {"a": 4}


@pytest.mark.parametrize(
    "event, namespace",
    [
        (stored(extra_keys=[["salt"], None]), (None, "salt")),
        (stored(lora_name="sql", lora_id=7, extra_keys=[["sql"], ["sql"]]), ("sql", None)),
        (stored(lora_name="sql", extra_keys=[["sql", "sql"], ["sql"]]), ("sql", "sql")),
        (["BlockStored", [1, 2], None, TOKENS, 4, 7, "GPU", "ab", [["ab", "c"], ["ab"]]], ("ab", "c")),
        (["BlockStored", [1, 2], None, TOKENS, 4, 7], (7, None)),
        (stored(lora_name="sql", cache_salt="salt"), ("sql", "salt")),
        (stored(cache_salt="derived", request_cache_salt="salt"), (None, "salt")),
        (stored(cache_salt="derived", request_cache_salt=None), None),
    ],
)
def test_adapters_and_salts_are_namespaces(event, namespace):
    assert decoded(event) == [BlockStored([1, 2], None, TOKENS, 4, namespace=namespace)]


def test_an_image_does_not_match_bare_placeholders_but_the_text_before_it_does():
    for keys in [[["cat", 1]], [b"digest of embeddings"], ["identity of an old version"]]:
        index = index_of(stored(extra_keys=[["salt"], keys]))
        assert index.match(TOKENS, (None, "salt")) == {"a": 4}
    cat, dog = decoded(stored(extra_keys=[None, [["cat", 0]]]), stored(extra_keys=[None, [["dog", 0]]]))
    assert cat.token_ids != dog.token_ids


def test_masked_blocks_are_not_put_at_a_guessed_place():
    index = index_of(stored(block_hashes=[2], group_idx=0, kv_cache_spec_kind="sliding_window", extra_keys=[None]))
    assert (index.match(TOKENS), index.stats()["blocks"]) == ({}, 0)


def test_a_window_group_that_evicts_leaves_the_match_whole():
    index = index_of(
        stored(group_idx=0, kv_cache_spec_kind="sliding_window"),
        stored(group_idx=1, kv_cache_spec_kind="full_attention"),
        {"type": "BlockRemoved", "block_hashes": [1], "medium": "GPU", "group_idx": 0},
        ["BlockRemoved", [1], "GPU", 0],
    )
    assert index.match(TOKENS) == {"a": 8}


def test_a_short_last_page_and_an_offloaded_copy_without_tokens():
    index = index_of(
        stored(),
        stored(block_hashes=[3], parent_block_hash=2, token_ids=[9, 10], block_size=2),
        stored(block_hashes=[1], token_ids=[], block_size=0, medium="CPU"),
    )
    assert (index.match([*TOKENS, 9, 10, 11]), index.match(TOKENS, tier="cpu")) == ({"a": 10}, {"a": 4})


@pytest.mark.parametrize(
    "medium, tier",
    [("gpu", "gpu"), ("cuda:0", "gpu"), ("cpu", "cpu"), ("Host-Pinned", "cpu"), ("fs", "disk"), ("OBJ", "external")],
)
def test_every_spelling_of_a_medium_is_read(medium, tier):
    removed = {"type": "BlockRemoved", "block_hashes": [1], "medium": medium}
    assert [event.tier for event in decoded(stored(medium=medium), removed)] == [tier, tier]


def test_an_unknown_medium_is_named():
    batch = decode_batch(pack([1.5, [stored(medium="TAPE"), stored()], 0]))
    assert (len(batch.events), batch.unknown_media) == (1, ("TAPE",))


def test_copies_are_counted_for_vllm_and_not_for_sglang_in_one_index():
    index, lengths = EventIndex(), {}
    for version in VERSIONS:
        paths = sorted((SAMPLES / version).glob("0[01]-int-stored-*.msgpack"))
        root, child = (decode_batch(path.read_bytes()).events for path in paths)
        index.apply(version, [*root, *child, *child, BlockRemoved(child[0].block_hashes)])
        prompt = [token for event in root + child for token in event.token_ids]
        lengths[version] = len(prompt) - index.match(prompt)[version]
    assert [version for version, lost in lengths.items() if not lost] == ["vllm-0.10.1", "vllm-0.35.0"]


@pytest.mark.parametrize(
    "block_hash, more, is_counted", [(2**63, [], True), (b"h" * 32, [], True), (1, [None], True), (-1, [], False)]
)
def test_vllms_arrays_are_told_from_sglangs(block_hash, more, is_counted):
    root = ["BlockStored", [7], None, TOKENS[:4], 4, None, "GPU"]
    child = ["BlockStored", [block_hash], 7, TOKENS[4:], 4, None, "GPU", *more]
    index = index_of(root, child, child, ["BlockRemoved", [block_hash], "GPU"])
    assert index.match(TOKENS) == {"a": 8 if is_counted else 4}


@pytest.mark.parametrize("repeat", [stored(group_idx=0), stored(group_idx=0, medium="CPU")], ids=["hit", "offload"])
def test_what_vllm_announces_again_without_a_second_copy_goes_with_one_removal(repeat):
    removal = {"type": "BlockRemoved", "block_hashes": [2, 1], "medium": repeat.get("medium")}
    assert index_of(repeat, repeat, repeat, removal).stats()["blocks"] == 0


def test_what_is_unknown_is_skipped():
    plain = BlockStored([1, 2], None, TOKENS, 4)
    assert decoded(
        {"type": "BlockMoved", "block_hashes": "other", "token_ids": {"a": 1}},
        ["BlockMoved", 1, 2],
        stored(medium="TAPE"),
        stored(ownership="mooncake"),
        stored(later={"a": [1]}),
        ["BlockStored", [1, 2], None, TOKENS, 4, None, "GPU", {"later": 1}, 5, "x", 1.5, 6, 7],
    ) == [plain, plain]
    assert decode_batch(bytearray(pack([3, [], None, "later"]))).timestamp == 3
    assert decode_batch(memoryview(pack([3.0, []]))).dp_rank is None


def test_ids_of_every_width_and_sign_of_encoding():
    ids = [
        b"\x05",
        b"\xcc\x80",
        b"\xcd\x01\x00",
        b"\xce\xff\0\0\1",
        b"\xcf" + bytes(7) + b"\7",
        b"\xd1\1\2",
        b"\xcc\xff",
    ]
    raw = msgspec.Raw(b"\xdd\0\0\0\7" + b"".join(ids))
    (event,) = decoded(stored(block_hashes=[1], token_ids=raw, block_size=7))
    assert event.token_ids == [5, 128, 256, 0xFF000001, 7, 258, 255]


@pytest.mark.parametrize(
    "payload, words",
    [
        (b"", "cut short"),
        (b"\xc1", "not msgpack"),
        (pack([1.0, []]) + b"\0", "after its end"),
        (pack({"events": []}), "no batch"),
        (pack([1.0, [5]]), "no batch"),
        (pack([1.0, [[]]]), "type"),
        (pack([1.0, [stored(), stored(token_ids=TOKENS[:7])]]), "event 1 .* do not fill"),
        (pack([1.0, [stored(token_ids=[-1] * 8)]]), "token_ids"),
        (pack([1.0, [stored(token_ids=[2**32] * 8)]]), "token_ids"),
        (pack([1.0, [stored(token_ids=[[1, "a"]] * 8)]]), "token_ids"),
        (pack([1.0, [stored(token_ids=None)]]), "token_ids"),
        (pack([1.0, [stored(block_size=-4)]]), "block_size"),
        (pack([1.0, [stored(block_hashes=[1, None])]]), "block hash"),
        (pack([1.0, [stored(extra_keys=[["salt"]])]]), "extra_keys"),
        (pack([1.0, [["BlockStored", [1]]]]), "block_size"),
        (pack([1.0, [{"type": "BlockStored", "block_hashes": [], "token_ids": [], "block_size": 1}]]), "parent"),
        (pack([1.0, [{"type": "BlockRemoved"}]]), "block_hashes"),
        (b"\x91" * 100_000, "limit of 32"),
        (b"\x92\x01\xdd\xff\xff\xff\xff", "limit of 1,048,576"),
        (b"\x92\x01\x91\xdd\xff\xff\xff\xff", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_payload_is_named(payload, words):
    with pytest.raises(EventError, match=words):
        decode_batch(payload)


def test_size_limits():
    with pytest.raises(EventError, match="limit of 134,217,728"):
        decode_batch(bytes(2**27 + 1))
    with pytest.raises(EventError, match="limit of 8,388,608"):
        decode_batch(b"\x92\x01\x91\xdd\x00\x80\x00\x00" + b"\x90" * 2**23)
    with pytest.raises(TypeError, match="payload"):
        decode_batch("text")


def test_damaged_samples_decode_or_raise_event_error():
    rng, index, outcomes = random.Random(0), EventIndex(), {True: 0, False: 0}
    for path in sorted(SAMPLES.glob("*/*.msgpack")):
        whole = path.read_bytes()
        for cut in range(len(whole)):
            with pytest.raises(EventError):
                decode_batch(whole[:cut])
        for _ in range(300):
            payload = bytearray(whole)
            payload[rng.randrange(len(whole))] = rng.randrange(256)
            try:
                index.apply("a", decode_batch(payload).events)
                outcomes[True] += 1
            except EventError:
                outcomes[False] += 1
        index.check()
    assert min(outcomes.values()) > 1000


@pytest.mark.parametrize(
    "namespace", [None, ("sql", None), (None, "s"), ("s", "s"), "s", 1, b"1", ("a", (1, None), "b")]
)
def test_what_is_encoded_comes_back(namespace):
    events = [
        BlockStored([1, -2], None, TOKENS, 4, namespace=namespace),
        BlockStored([3], -2, TOKENS[:4], 4, tier="cpu", group=1, full_attention=False),
        *[BlockRemoved([1, b"hash"], tier=tier) for tier in ("gpu", "cpu", "disk", "external")],
        AllBlocksCleared(),
    ]
    batch = decode_batch(encode_batch(events, dp_rank=3, timestamp=1.5))
    assert (batch.timestamp, batch.events, batch.dp_rank) == (1.5, events, 3)


def test_a_namespace_that_msgpack_cannot_carry_stays_apart():
    spaces = [2**70, 2**71, "\ud800", ("\ud800", None)]
    batch = decode_batch(encode_batch([BlockStored([1], None, [1], 1, namespace=space) for space in spaces]))
    assert len({event.namespace for event in batch.events} - {None}) == len(spaces)


@pytest.mark.parametrize(
    "module, missing, extra",
    [("kv_events", "msgspec", "events"), ("subscriber", "zmq", "events"), ("ray_serve", "ray", "ray")],
)
def test_a_missing_extra_says_how_to_install_it(module, missing, extra):
    code = f"import sys; sys.modules['{missing}'] = None; import radixlib.integrations.{module}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=SAMPLES.parents[2])
    assert result.stderr.splitlines()[-1].endswith(f"in the radixlib checkout, run: pip install '.[{extra}]'")


def test_a_batch_that_no_reader_would_take_is_not_written():
    with pytest.raises(EventError, match="over the limit of 1,048,576"):
        encode_batch([AllBlocksCleared()] * (2**20 + 1))


@pytest.mark.parametrize(("sent", "read"), [("chat-1", "chat-1"), (None, None), (7, None), (["a"], None)])
def test_a_session_id_is_read_if_it_is_text(sent, read):
    event = {"type": "BlockStored", "block_hashes": [1], "parent_block_hash": None, "token_ids": [5], "block_size": 1}
    (stored,) = decode_batch(msgspec.msgpack.encode([1.0, [event | {"session_id": sent}]])).events
    assert stored.session_id == read
    assert decode_batch(encode_batch([stored])).events == [stored]
