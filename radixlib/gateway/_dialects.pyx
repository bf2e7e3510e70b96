"""What one parsed event, or a whole answer, says in each dialect. A field of the wrong shape counts as missing."""

cimport cython


cdef tuple RESPONSE_ENDS = ("response.completed", "response.incomplete", "response.failed")
cdef frozenset GENERATED = frozenset(
    "content text reasoning reasoning_content refusal tool_calls function_call audio token_ids output_ids".split()
)
# Anthropic's errors have a type and no code, and so do some of the Responses API's.
cdef dict STATUS_OF_ERROR = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 503,
}
cdef object MAX_COUNT = 2**53


@cython.final
@cython.no_gc
cdef class News:
    """What one event adds to what is known of its answer."""


cdef News read_event(object value):
    cdef News news = News.__new__(News)
    # SGLang answers a batch with a list. The first answer stands for all.
    event = as_object(value[0] if isinstance(value, list) and value else value)
    kind = as_text(event.get("type")) or ""
    if kind == "error" or event.get("object") == "error" or event.get("error"):
        read_error(event.get("error") or event, news)
        news.is_last = kind == "error" and "error" in event  # only Anthropic sends nothing after an error
    if kind.startswith("response."):
        read_response(as_object(event.get("response")), news)
        # A function's name is generated too, and comes before its first delta.
        news.has_token |= bool(event.get("delta") or as_object(event.get("item")).get("name"))
        news.is_last = kind in RESPONSE_ENDS
    elif event.get("object") == "response":
        read_response(event, news)
    elif kind.startswith(("message", "content_block")):
        read_anthropic(event, news)
        news.is_last = kind == "message_stop"
    elif "meta_info" in event:
        read_sglang(event, news)
    elif "stop" in event and "tokens_evaluated" in event:
        read_llama_cpp(event, news)
    else:
        read_choices(event, news)
    return news


cdef int read_choices(dict event, News news) except -1:
    news.id = as_text(event.get("id") or event.get("request_id"))
    choices = event.get("choices")
    for item in choices if isinstance(choices, list) else ():
        choice = as_object(item)
        news.has_token |= has_token(choice) or has_token(as_object(choice.get("delta") or choice.get("message")))
        news.stop_reason = as_text(choice.get("finish_reason")) or news.stop_reason
    read_usage(as_object(event.get("usage")), news)
    return 0


cdef int read_response(dict response, News news) except -1:
    news.id = as_text(response.get("id"))
    news.has_token = bool(response.get("output"))
    if response.get("status") not in ("queued", "in_progress"):
        reason = as_object(response.get("incomplete_details")).get("reason")
        news.stop_reason = as_text(reason or response.get("status"))
    if response.get("error"):
        read_error(response["error"], news)
    read_usage(as_object(response.get("usage")), news)
    return 0


cdef int read_anthropic(dict event, News news) except -1:
    message = as_object(event.get("message")) or event
    delta, block = as_object(event.get("delta")), as_object(event.get("content_block"))
    news.id = as_text(message.get("id"))
    news.has_token = bool(message.get("content"))
    for name in ("text", "thinking", "partial_json", "name", "data"):
        news.has_token |= bool(delta.get(name) or block.get(name))
    news.stop_reason = as_text(delta.get("stop_reason") or message.get("stop_reason"))
    usage = as_object(message.get("usage"))
    read_usage(usage, news)
    news.cached_tokens = as_count(usage.get("cache_read_input_tokens"))
    if news.prompt_tokens is not None:  # here `input_tokens` leaves out what was read from the cache or written to it
        news.prompt_tokens += (news.cached_tokens or 0) + (as_count(usage.get("cache_creation_input_tokens")) or 0)
    return 0


cdef int read_sglang(dict event, News news) except -1:
    details = as_object(event["meta_info"])
    reason = details.get("finish_reason")
    news.id = as_text(details.get("id"))
    news.has_token = has_token(event)
    news.stop_reason = as_text(as_object(reason).get("type") or reason)
    if as_object(reason).get("status_code"):  # the engine aborted it, and not at the client's wish
        read_error(reason, news)
    read_usage(details, news)
    return 0


cdef int read_llama_cpp(dict event, News news) except -1:
    news.has_token, news.is_last = has_token(event), event["stop"] is True
    if news.is_last:
        news.stop_reason = as_text(event.get("stop_type")) or "stop"
        news.prompt_tokens = as_count(event["tokens_evaluated"])
        news.output_tokens = as_count(event.get("tokens_predicted"))
        news.cached_tokens = as_count(as_object(event.get("timings")).get("cache_n"))
    return 0


cdef int read_usage(dict usage, News news) except -1:
    details = as_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details")) or usage
    news.prompt_tokens = as_count(usage.get("prompt_tokens", usage.get("input_tokens")))
    news.output_tokens = as_count(usage.get("completion_tokens", usage.get("output_tokens")))
    news.cached_tokens = as_count(details.get("cached_tokens"))
    return 0


cdef bint has_token(dict holder) except -1:
    for name, value in holder.items():
        if name in GENERATED and value:
            return True
    return False


cdef int read_error(object error, News news) except -1:
    details = as_object(error)
    news.error = as_text(details.get("message") or error) or "the engine gave no message"
    for name in ("code", "status_code", "type"):
        value = details.get(name)
        status = STATUS_OF_ERROR.get(value) if isinstance(value, str) else as_count(value)
        if status is not None and 400 <= status < 600:
            news.error_status = status
            break
    return 0


cdef inline dict as_object(object value):
    return value if isinstance(value, dict) else {}


cdef inline str as_text(object value):
    return value if isinstance(value, str) and value else None


cdef inline object as_count(object value):
    return value if type(value) is int and 0 <= value < MAX_COUNT else None
