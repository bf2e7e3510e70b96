"""The relay's threads, which pass the middle of a stream from a worker's socket to its client's. Linux only.

They decide nothing. A thread passes on whole HTTP chunks of whole events that hold no news for the router. At anything
else, be it an error, the end, or a client that takes only part of a write, it stops and gives the stream back.
"""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport uint32_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport write

from radixlib.gateway._markers cimport ends_event, next_marker


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)

cdef extern from "<sys/epoll.h>" nogil:
    enum: EPOLLIN, EPOLL_CTL_ADD, EPOLL_CTL_DEL
    ctypedef union epoll_data_t:
        int fd
    struct epoll_event:
        uint32_t events
        epoll_data_t data
    int epoll_ctl(int epoll, int operation, int descriptor, epoll_event* event)
    int epoll_wait(int epoll, epoll_event* events, int most, int timeout)

cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_DONTWAIT, MSG_NOSIGNAL
    Py_ssize_t recv(int socket, void* buffer, size_t size, int flags)
    Py_ssize_t send(int socket, const void* buffer, size_t size, int flags)


cdef enum:
    READ_BYTES = 65536
    BATCH = 256
    LENGTH_DIGITS = 8

cdef enum State:
    UNUSED
    PASSING
    STOPPED


# All zeros is an unused one, with its lock open.
cdef struct Stream:
    pthread_mutex_t lock  # held from a read until its bytes are sent or put aside
    State state
    int epoll
    int client
    bint has_stop_reason
    double read_at
    Py_ssize_t chunks  # that were passed on
    # What was read and not sent: first bytes that were to be sent, then bytes for Python to read.
    char* rest
    Py_ssize_t unsent, rest_size


@cython.final
cdef class Passage:
    """The streams that are lent, by the descriptor of the worker's socket, which must be below `size`.

    A stream's descriptors must stay open from `open` to `close`. An event that was under way for an earlier stream with
    the same number does no harm: it makes a thread read the present one, for the present one's client.
    """

    cdef Stream* streams
    cdef Py_ssize_t size

    def __cinit__(self, unsigned int size):
        self.size, self.streams = size, <Stream*>calloc(size, sizeof(Stream))
        if self.streams == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self.streams)

    def run(self, int epoll, int stopped_pipe):
        """One thread's work, until `epoll` reports an event of `stopped_pipe`.

        The descriptor of each stream that stops is written to that pipe, as a C int.
        """
        cdef int error
        with nogil:
            error = pass_streams(self.streams, self.size, epoll, stopped_pipe)
        if error:
            raise OSError(error, "the relay cannot wait for its sockets")

    def open(self, int worker, int client, int epoll, bint has_stop_reason):
        cdef Stream* stream = self.locked(worker)
        cdef epoll_event event = epoll_event(EPOLLIN, epoll_data_t(worker))
        try:
            if stream.state != UNUSED:
                raise ValueError("the stream is open already")
            if epoll_ctl(epoll, EPOLL_CTL_ADD, worker, &event):
                PyErr_SetFromErrno(OSError)
            stream.state, stream.epoll, stream.client, stream.has_stop_reason = PASSING, epoll, client, has_stop_reason
            stream.read_at = stream.chunks = 0
        finally:
            pthread_mutex_unlock(&stream.lock)

    def read_at(self, int worker):
        """When the worker last sent something, by the monotonic clock; 0 if it has not."""
        cdef Stream* stream = self.locked(worker)
        cdef double read_at = stream.read_at
        pthread_mutex_unlock(&stream.lock)
        return read_at

    def close(self, int worker):
        """No thread touches it after this. Returns the bytes to send first, those to read, `read_at` and `chunks`."""
        cdef Stream* stream = self.locked(worker)
        if stream.state == PASSING:
            epoll_ctl(stream.epoll, EPOLL_CTL_DEL, worker, NULL)
        cdef char* rest = stream.rest
        cdef Py_ssize_t unsent = stream.unsent, size = stream.rest_size, chunks = stream.chunks
        cdef double read_at = stream.read_at
        stream.state, stream.rest, stream.unsent, stream.rest_size = UNUSED, NULL, 0, 0
        pthread_mutex_unlock(&stream.lock)
        if rest == NULL:
            if size:
                raise MemoryError("the relay lost bytes of a stream")
            return b"", b"", read_at, chunks
        try:
            return rest[:unsent], rest[unsent:size], read_at, chunks
        finally:
            free(rest)

    cdef Stream* locked(self, int worker) except NULL:
        """A thread holds the lock only for calls that do not wait, and never asks for the GIL."""
        if not 0 <= worker < self.size:
            raise ValueError(f"descriptor {worker} is beyond the relay's table")
        pthread_mutex_lock(&self.streams[worker].lock)
        return &self.streams[worker]


def passable_length(bytes data not None, bint has_stop_reason):
    """How much of one read a thread would pass on. For tests."""
    cdef Py_ssize_t chunks = 0
    return plain_chunks(data, len(data), has_stop_reason, &chunks)


cdef int pass_streams(Stream* streams, Py_ssize_t size, int epoll, int stopped_pipe) noexcept nogil:
    cdef epoll_event events[BATCH]
    cdef char buffer[READ_BYTES]
    cdef timespec now
    cdef int count, worker, i
    cdef bint has_stopped
    while True:
        count = epoll_wait(epoll, events, BATCH, -1)
        if count < 0 and errno != EINTR:
            return errno
        clock_gettime(CLOCK_MONOTONIC, &now)
        for i in range(count):
            worker = events[i].data.fd
            if worker == stopped_pipe or not 0 <= worker < size:
                return 0
            pthread_mutex_lock(&streams[worker].lock)
            has_stopped = streams[worker].state == PASSING and not pass_on(&streams[worker], worker, buffer, &now)
            if has_stopped:
                streams[worker].state = STOPPED
                epoll_ctl(streams[worker].epoll, EPOLL_CTL_DEL, worker, NULL)
            pthread_mutex_unlock(&streams[worker].lock)
            while has_stopped and write(stopped_pipe, &worker, sizeof(int)) < 0 and errno == EINTR:
                pass


cdef bint pass_on(Stream* stream, int worker, char* buffer, const timespec* now) noexcept nogil:
    """One read. Returns whether the stream can go on. Python finds a socket's end or error for itself."""
    cdef Py_ssize_t size = recv(worker, buffer, READ_BYTES, MSG_DONTWAIT)
    if size <= 0:
        return size < 0 and errno == EAGAIN
    stream.read_at = now.tv_sec + 1e-9 * now.tv_nsec
    cdef Py_ssize_t plain = plain_chunks(buffer, size, stream.has_stop_reason, &stream.chunks), sent = 0
    if plain:
        sent = send(stream.client, buffer, plain, MSG_DONTWAIT | MSG_NOSIGNAL)
        sent = max(sent, 0)
    if sent < size:
        stream.unsent, stream.rest_size, stream.rest = plain - sent, size - sent, <char*>malloc(size - sent)
        if stream.rest != NULL:
            memcpy(stream.rest, buffer + sent, size - sent)
    return sent == size


cdef Py_ssize_t plain_chunks(const char* text, Py_ssize_t size, bint has_stop_reason, Py_ssize_t* count) noexcept nogil:
    """The bytes at the start that are whole HTTP chunks, each of whole events with no marker. It adds to `count`."""
    cdef Py_ssize_t plain = 0, at, length
    while True:
        at, length = plain, 0
        while at < min(size, plain + LENGTH_DIGITS) and hex_digit(text[at]) >= 0:
            length = 16 * length + hex_digit(text[at])
            at += 1
        if not (length and at + length + 4 <= size and is_line_end(text + at) and is_line_end(text + at + 2 + length)):
            return plain
        at += 2
        if text[at + length - 1] != c"\n" or not ends_event(text + at, length - 1):
            return plain
        if next_marker(text + at, length, has_stop_reason) < length:
            return plain
        plain = at + length + 2
        count[0] += 1


cdef inline bint is_line_end(const char* text) noexcept nogil:
    return text[0] == c"\r" and text[1] == c"\n"


cdef inline int hex_digit(char byte) noexcept nogil:
    if c"0" <= byte <= c"9":
        return byte - c"0"
    return (byte | 0x20) - c"a" + 10 if c"a" <= byte | 0x20 <= c"f" else -1
