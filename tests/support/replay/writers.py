"""One short chat, as each tool that logs model calls lays it out."""

import json

SYSTEM, QUESTION, ANSWER, FOLLOW_UP = "Be brief. " * 40, "Why? " * 80, "Because. " * 8, "And then? " * 20
FIRST = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
SECOND = [*FIRST, {"role": "assistant", "content": ANSWER}, {"role": "user", "content": FOLLOW_UP}]
# The second of arrival, the messages, their tokens, the answer's tokens, and why it stopped.
CALLS = [(0, FIRST, 320, 18, "tool_calls"), (7, SECOND, 400, 5, "stop")]
NO_CALLS = ("invoke_agent", "embeddings")
EPOCH = 1_750_000_000


def litellm(second, messages, tokens, answer, reason):
    return {
        "id": f"chatcmpl-{second}",
        "call_type": "acompletion",
        "cache_hit": None,
        "startTime": EPOCH + second,
        "messages": messages,
        "model_parameters": {"max_tokens": 999},
        "prompt_tokens": tokens,
        "completion_tokens": answer,
        "response": {"choices": [{"finish_reason": reason}]},
    }


def litellm_spend_log(second, messages, tokens, answer, reason):
    row = litellm(second, {}, tokens, answer, reason)
    return row | {"proxy_server_request": json.dumps({"messages": messages}), "model_parameters": None}


def anthropic(second, messages, tokens, answer, reason):
    usage = {"input_tokens": 9, "cache_read_input_tokens": tokens - 10, "cache_creation_input_tokens": 1}
    response = {
        "usage": usage | {"output_tokens": answer},
        "stop_reason": "end_turn" if reason == "stop" else "tool_use",
    }
    return {"ts": second, "request": {"system": SYSTEM, "messages": messages[1:]}, "response": response}


def sglang(second, messages, tokens, answer, reason):
    latency = 30 - 2 * second  # so they end, and are logged, in the other order
    details = {"finish_reason": {"type": reason}, "prompt_tokens": tokens, "completion_tokens": answer}
    return {
        "timestamp": f"2025-06-01T10:00:{second + latency}.000000",
        "event": "request.finished",
        "rid": f"r{second}",
        "obj": {"text": None, "input_ids": list(range(tokens)), "sampling_params": {"max_new_tokens": 999}},
        "out": {"text": "", "meta_info": details | {"e2e_latency": latency}},
    }


def typed(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(typed, value))}}
    if isinstance(value, dict):
        return {"kvlistValue": {"values": pairs(value)}}
    return {"intValue" if isinstance(value, int) else "stringValue": str(value)}


def pairs(attributes):
    return [{"key": key, "value": typed(value)} for key, value in attributes.items()]


def otlp(second, messages, tokens, answer, reason, encode=json.dumps):
    turns = [{"role": turn["role"], "parts": [{"type": "text", "content": turn["content"]}]} for turn in messages]
    call = {
        "gen_ai.operation.name": "chat",
        "gen_ai.system_instructions": encode(turns[0]["parts"]),
        "gen_ai.input.messages": encode(turns[1:]),
        "gen_ai.usage.input_tokens": tokens,
        "gen_ai.usage.output_tokens": answer,
        "gen_ai.response.finish_reasons": [reason],
    }
    others = [{"http.route": "/chat"}, *(call | {"gen_ai.operation.name": name} for name in NO_CALLS)]
    spans = [{"startTimeUnixNano": f"{EPOCH + second}000000000", "attributes": pairs(one)} for one in [*others, call]]
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {"name": "app"}, "spans": spans}]}]}


def otlp_structured(*call):
    return otlp(*call, encode=list)


def jaeger(*call):
    span = otlp(*call)["resourceSpans"][0]["scopeSpans"][0]["spans"][-1]
    tags = [{"key": one["key"], "value": next(iter(one["value"].values()))} for one in span["attributes"][:-1]]
    tags.append({"key": "gen_ai.response.finish_reasons", "value": json.dumps(call[-1:])})
    return {"data": [{"spans": [{"startTime": int(span["startTimeUnixNano"]) // 1000, "tags": tags}]}]}


def console_span(second, attributes):
    return {"name": "chat", "start_time": f"2025-06-01T10:00:0{second}.000000Z", "attributes": attributes, "events": []}


def numbered(prefix, messages):
    return {prefix.format(n) + name: value for n, turn in enumerate(messages) for name, value in turn.items()}


def openllmetry(second, messages, tokens, answer, reason):
    counts = {"gen_ai.usage.prompt_tokens": tokens, "gen_ai.usage.completion_tokens": answer}
    ending = {"gen_ai.completion.0.finish_reason": reason}
    return console_span(second, numbered("gen_ai.prompt.{}.", messages) | counts | ending)


def vercel(second, messages, tokens, answer, reason):
    counts = {"gen_ai.usage.input_tokens": tokens, "gen_ai.usage.output_tokens": answer}
    ending = {"gen_ai.response.finish_reasons": [reason.replace("_", "-")]}
    return console_span(second, {"ai.prompt.messages": json.dumps(messages)} | counts | ending)


def openinference(second, messages, tokens, answer, reason):
    counts = {"llm.token_count.prompt": tokens, "llm.token_count.completion": answer, "llm.finish_reason": reason}
    kind = {"openinference.span.kind": "LLM"}
    return console_span(second, numbered("llm.input_messages.{}.message.", messages) | counts | kind)


WRITERS = [
    litellm,
    litellm_spend_log,
    anthropic,
    sglang,
    otlp,
    otlp_structured,
    jaeger,
    vercel,
    openllmetry,
    openinference,
]
SAMPLES = {writer.__name__: [writer(*call) for call in CALLS] for writer in WRITERS}
SAMPLES["aibrix"] = [
    {"timestamp": 0, "requests": []},
    {"timestamp": 1000, "requests": [{"prompt": QUESTION, "prompt_length": 160, "output_length": 18, "session_id": 0}]},
    {"timestamp": 8000, "requests": [{"prompt": FOLLOW_UP, "prompt_length": 62, "output_length": 5, "session_id": 0}]},
]
SAMPLES["aiperf"] = [
    {"session_id": "a", "input_length": 1100, "output_length": 100, "hash_ids": [1, 2, 3]},
    {"session_id": "a", "delay": 7000, "input_length": 400, "output_length": 5, "hash_ids": [4]},
]
SAMPLES["aiperf text"] = [{"session_id": "a", "turns": [{"text": QUESTION}, {"text": FOLLOW_UP, "delay": 7000}]}]
SAMPLES["sharegpt"] = [
    {
        "id": "a",
        "conversations": [
            {"from": speaker, "value": text}
            for speaker, text in [("human", QUESTION), ("gpt", ANSWER), ("human", FOLLOW_UP), ("gpt", "So.")]
        ],
    }
]
