"""Writing and checking the bytes that replicas trade."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.math cimport INFINITY
from libc.string cimport memcmp, memcpy, memmove, memset

from radixlib._core.ids cimport MAX_LENGTH
from radixlib._core.kernels cimport digest_blocks, widen_words
from radixlib._core.memory cimport deallocate, reallocate
from radixlib.routing._index.openings cimport opening_digest, seal

from radixlib.errors import UpdateError


cdef const char* MAGIC = b"RXUP"
cdef uint32_t VERSION = 1
cdef size_t CHECKED_FROM = 16
cdef size_t MAX_BYTES = 1 << 30
# A larger buffer is given back when its batch is finished.
cdef size_t KEPT_BYTES = 1 << 20


@cython.final
cdef class Writer:
    def __dealloc__(self):
        deallocate(self.data)

    cdef void* add(self, Kind kind, size_t size) except NULL:
        cdef char* record = make_room(self, size)
        memset(record, 0, size)
        (<RecordHead*>record)[0] = RecordHead(size, kind, 0, 0)
        self.size += size
        return record

    cdef void* add_with_prompt(self, Kind kind, size_t size, Symbols symbols, object space) except NULL:
        cdef uint32_t count = min(symbols.count, <Py_ssize_t>MAX_SYMBOLS)
        cdef PromptHead prompt = PromptHead(space or 0, symbols.blocks[symbols.is_text], count)
        cdef char* record = make_room(self, size + prompt_size(&prompt, 8))
        cdef uint64_t* digests = <uint64_t*>(record + size + sizeof(PromptHead))
        memset(record, 0, size)
        (<RecordHead*>record)[0] = RecordHead(size + prompt_size(&prompt, 8), kind, 8, 0)
        (<PromptHead*>(record + size))[0] = prompt
        digests[0] = opening_digest(symbols)
        if later_blocks(&prompt):
            memcpy(digests + 1, <const uint64_t*>symbols.data + prompt.block, 8 * later_blocks(&prompt))
        self.size += (<RecordHead*>record).size
        return record

    cdef int add_sticky_key(self, Assignment assignment, double now) except -1:
        cdef StickyKey* record = <StickyKey*>self.add(STICKY_KEY, sizeof(StickyKey))
        record.key, record.home, record.moves = assignment.key, assignment.home.digest, assignment.moves
        record.standby = assignment.standby.digest if assignment.standby is not None else 0
        record.age = as_seconds(now - assignment.used_at)
        return 0

    cdef int add_name(self, uint64_t name, uint64_t worker) except -1:
        cdef Name* record = <Name*>self.add(NAME, sizeof(Name))
        record.name, record.worker = name, worker
        return 0

    cdef bytes finish(self, uint64_t name, uint64_t sender, uint64_t sequence):
        cdef bytes batch = PyBytes_FromStringAndSize(NULL, sizeof(BatchHead) + self.size)
        cdef BatchHead* head = <BatchHead*>PyBytes_AS_STRING(batch)
        memcpy(head.magic, MAGIC, 4)
        head.version, head.size, head.name, head.sender, head.sequence = VERSION, len(batch), name, sender, sequence
        if self.size:
            memcpy(head + 1, self.data, self.size)
        head.checksum = checksum_of(head, head.size)
        self.size = 0
        if self.capacity > KEPT_BYTES:
            deallocate(self.data)
            self.data, self.capacity = NULL, 0
        return batch

    cdef void drop_older_half(self) noexcept:
        cdef size_t dropped = 0
        while dropped < self.size // 2:
            dropped += (<RecordHead*>(self.data + dropped)).size
        self.size -= dropped
        memmove(self.data, self.data + dropped, self.size)


cdef inline char* make_room(Writer writer, size_t size) except NULL:
    if writer.size + size > writer.capacity:
        writer.data = <char*>reallocate(writer.data, 2 * (writer.size + size))
        writer.capacity = 2 * (writer.size + size)
    return writer.data + writer.size


cdef inline size_t padded(size_t size) noexcept:
    return (size + 7) // 8 * 8


cdef inline uint64_t checksum_of(const BatchHead* head, size_t size) noexcept:
    cdef uint64_t checksum
    digest_blocks(<const char*>head + CHECKED_FROM, size - CHECKED_FROM, 1, &checksum)
    return checksum


def with_checksum(bytes batch not None):
    """For tests and the fuzzer: one edited batch, with the size and checksum that let it reach the other checks."""
    if <size_t>len(batch) < sizeof(BatchHead):
        return batch
    cdef bytes copy = PyBytes_FromStringAndSize(batch, len(batch))
    cdef BatchHead* head = <BatchHead*>PyBytes_AS_STRING(copy)
    head.size = len(copy)
    head.checksum = checksum_of(head, head.size)
    return copy


# Prompts


cdef inline size_t later_blocks(const PromptHead* prompt) noexcept:
    return prompt.count - min(prompt.count, prompt.block)


cdef inline size_t prompt_size(const PromptHead* prompt, int symbol_bytes) noexcept:
    return sizeof(PromptHead) + (8 + 8 * later_blocks(prompt) if prompt.block else padded(prompt.count * symbol_bytes))


cdef bint read_prompt(const PromptHead* prompt, int symbol_bytes, Symbols symbols) except -1:
    cdef bint is_text = prompt.space & 1
    if not prompt.block:
        read_exact(prompt, symbol_bytes, symbols)
        return True
    if symbols.width == 1 or prompt.block != symbols.blocks[is_text]:
        return False
    cdef uint64_t* target = <uint64_t*>symbols.blank(prompt.count, is_text)
    cdef const uint64_t* digests = <const uint64_t*>(prompt + 1)
    seal(symbols, digests[0])
    memcpy(target + prompt.count - later_blocks(prompt), digests + 1, 8 * later_blocks(prompt))
    return True


cdef int read_exact(const PromptHead* prompt, int symbol_bytes, Symbols symbols) except -1:
    cdef Symbols exact = symbols if symbols.width == 1 else Symbols(1, 1)
    widen_words(prompt + 1, symbol_bytes, exact.blank(prompt.count, prompt.space & 1), prompt.count)
    if exact is not symbols:
        symbols.encode_exact(exact)
        seal(symbols, opening_digest(symbols))
    return 0


# Checking


cdef int check_updates(bytes updates) except -1:
    cdef const char* data = updates
    cdef size_t size = len(updates), offset = 0, place
    cdef const BatchHead* head
    cdef const RecordHead* record
    if size > MAX_BYTES:
        raise UpdateError(f"the updates are longer than the limit of {MAX_BYTES:,} bytes")
    while offset < size:
        head = <const BatchHead*>(data + offset)
        if memcmp(data + offset, MAGIC, min(<size_t>4, size - offset)):
            raise UpdateError(f"these are not a router's updates: no batch begins at byte {offset}")
        if size - offset >= 8 and head.version != VERSION:
            raise UpdateError(f"the updates are in format {head.version}, and this release reads format {VERSION}")
        if size - offset < sizeof(BatchHead) or head.size > size - offset:
            raise UpdateError(f"the updates are cut short in the batch at byte {offset}")
        if head.size < sizeof(BatchHead) or head.size % 8 or head.checksum != checksum_of(head, head.size):
            raise UpdateError(f"the updates are damaged: the batch at byte {offset} does not match its checksum")
        place, offset = offset + sizeof(BatchHead), offset + head.size
        while place < offset:
            record = <const RecordHead*>(data + place)
            if record.size < sizeof(RecordHead) or record.size % 8 or record.size > offset - place:
                raise UpdateError(f"the updates are damaged: the record at byte {place} has a size of {record.size}")
            if not is_sound(record):
                raise UpdateError(f"the updates are damaged: the record at byte {place} is not one of its kind")
            place += record.size
    return 0


cdef bint is_sound(const RecordHead* record) noexcept:
    """A kind that a later release has added passes, and is skipped."""
    cdef size_t rest = record.size - sizeof(RecordHead), i
    if record.kind == START:
        if not (has_prompt(record, sizeof(Start)) if record.detail else record.size == sizeof(Start)):
            return False
        return (<const Start*>record).route.uncached <= (<const Start*>record).route.tokens
    if record.kind == FIRST_TOKEN:
        return record.size == sizeof(FirstToken) and is_seconds((<const FirstToken*>record).waited)
    if record.kind == END:
        return record.size == sizeof(End) and record.detail <= DROPPED
    if record.kind == UNSTREAMED:
        return record.size == sizeof(End)
    if record.kind == TAG:
        return record.size == sizeof(Tag) and (<const Tag*>record).length <= MAX_LENGTH
    if record.kind == COUNTS:
        return record.size == sizeof(EngineCounts)
    if record.kind == OPEN_ROUTES:
        for i in range(rest // sizeof(Listed)):
            if (<const Listed*>(record + 1))[i].route.uncached > (<const Listed*>(record + 1))[i].route.tokens:
                return False
        return rest % sizeof(Listed) == 0 and rest // sizeof(Listed) <= MAX_LISTED
    if record.kind == HELD:
        return has_prompt(record, sizeof(Held)) and is_seconds((<const Held*>record).age)
    if record.kind == STICKY_KEY:
        return record.size == sizeof(StickyKey) and is_seconds((<const StickyKey*>record).age)
    return record.kind != NAME or record.size == sizeof(Name)


cdef inline bint is_seconds(float value) noexcept:
    return 0 <= value < INFINITY


cdef bint has_prompt(const RecordHead* record, size_t offset) noexcept:
    if record.size < offset + sizeof(PromptHead):
        return False
    cdef const PromptHead* prompt = <const PromptHead*>(<const char*>record + offset)
    if not 0 < prompt.count <= MAX_SYMBOLS or (record.detail != 8 if prompt.block else record.detail not in (1, 2, 4)):
        return False
    if (1 + later_blocks(prompt)) * <uint64_t>prompt.block > MAX_LENGTH and later_blocks(prompt):
        return False
    return record.size == offset + prompt_size(prompt, record.detail)
