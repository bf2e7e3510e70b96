"""What real engines answer, in health and in failure. It runs in their environments, on the standard library.

The mocks replay `recordings/ENGINE.json`. A test beside each real engine asks the same again, and fails if an answer
has another shape. `RADIXLIB_RECORD=1` makes that test write the file instead.
"""

import http.client
import json
import os
import re
import threading
from pathlib import Path

FOLDER = Path(__file__).with_name("recordings")
# Of a page of metrics, which has thousands of lines, the series that the server reads or might.
SERIES = re.compile(
    r"(vllm:(cache_config_info|kv_cache_usage_perc|(prompt|generation)_tokens_total|engine_sleep_state)\{|process_start)"
)
# The same of the hundreds of settings in SGLang's /server_info.
SETTINGS = ["kv_events", "enable_session_radix_cache", "enable_hierarchical_cache"]
SETTINGS += ["hicache_ratio", "hicache_size", "hicache_host_memory_mode"]
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 3, "temperature": 0}
COMPLETION = {"model": "m", "prompt": "The sky is", "max_tokens": 3, "temperature": 0}
TOO_LONG = CHAT | {"messages": [{"role": "user", "content": "word " * 2000}]}
ENDLESS = CHAT | {"max_tokens": 200, "ignore_eos": True}
COMMON_ROUTES = {
    "chat": ("/v1/chat/completions", CHAT),
    "completion": ("/v1/completions", COMPLETION),
    "response": ("/v1/responses", {"model": "m", "input": "Name a colour.", "max_output_tokens": 16, "temperature": 0}),
    "message": ("/v1/messages", CHAT),
    "too long": ("/v1/chat/completions", TOO_LONG),
    "another model": ("/v1/chat/completions", CHAT | {"model": "other"}),
}


def recorded(engine):
    return json.loads((FOLDER / f"{engine}.json").read_text())


class Recorder:
    """Keeps each exchange with the server at `port`, by a name."""

    def __init__(self):
        self.port, self.exchanges = None, {}

    def ask(self, path, body=None, on_head=lambda: None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        try:
            data = None if body is None else json.dumps(body)
            connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            on_head()
            text = reply.read().decode()
        finally:
            connection.close()
        if path == "/metrics":
            text = "".join(filter(SERIES.match, text.splitlines(keepends=True)))
        if path == "/server_info":
            info = json.loads(text)
            states = [{"memory_usage": {"kvcache": one["memory_usage"]["kvcache"]}} for one in info["internal_states"]]
            text = json.dumps({name: info[name] for name in SETTINGS} | {"internal_states": states})
        kind = reply.getheader("Content-Type", "").partition(";")[0]
        return {"path": path, "request": body, "status": reply.status, "type": kind, "body": without_paths(text)}

    def record(self, name, path, body=None):
        exchange = self.exchanges[name] = self.ask(path, body)
        if len(json.dumps(body)) > 1000:
            exchange["request"] = {name: value for name, value in body.items() if name != "messages"}
        return exchange

    def record_routes(self, **more):
        """Each whole, and streamed."""
        for name, (path, body) in (COMMON_ROUTES | more).items():
            self.record(name, path, body)
            self.record(f"{name}, streamed", path, body | {"stream": True})

    def begin(self, path, body, has_begun=None):
        """Sends a request in a thread. Returns a function that waits for the exchange."""
        exchanges, head = [], threading.Event()
        thread = threading.Thread(target=lambda: exchanges.append(self.ask(path, body, head.set)), daemon=True)
        thread.start()
        while thread.is_alive() and not (has_begun() if has_begun else head.is_set()):
            thread.join(0.02)
        return lambda: thread.join() or exchanges[0]

    def check(self, engine):
        if os.environ.get("RADIXLIB_RECORD"):
            (FOLDER / f"{engine}.json").write_text(json.dumps(self.exchanges, indent=1) + "\n")
        known = recorded(engine)
        assert self.exchanges.keys() == known.keys()
        for name, exchange in self.exchanges.items():
            assert outline(exchange) == outline(known[name]), f"{engine} answers {name!r} otherwise than it did"


def without_paths(text):
    """An engine names its model's files."""
    return re.sub(r'"/[^"]*/(model|[\w.-]+\.gguf)"', r'"/models/\1"', text)


def documents(exchange):
    """The JSON of a whole answer or of each event, or None if it has another type."""
    if exchange["type"] == "text/event-stream":
        lines = [line[5:].strip() for line in exchange["body"].splitlines() if line.startswith("data:")]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]
    return [json.loads(exchange["body"])] if exchange["type"] == "application/json" and exchange["body"] else None


def fields(value, place=""):
    """Where a document has which kind of value, such as `.choices[].index: number`. Codes count with their values."""
    if isinstance(value, dict):
        return {field for name, inner in value.items() for field in fields(inner, f"{place}.{name}")}
    if isinstance(value, list):
        return {field for inner in value for field in fields(inner, f"{place}[]")}
    if value is None:
        return set()
    if value == "[DONE]" or place.endswith((".code", ".status_code", ".owned_by", ".type")):
        return {f"{place}: {value}"}
    return {f"{place}: {'text' if isinstance(value, str) else 'flag' if isinstance(value, bool) else 'number'}"}


def series(page):
    """Each series of a page of metrics, with each of its labels."""
    lines = [re.match(r"([\w:]+)(.*)", line).groups() for line in page.splitlines() if not line.startswith("#")]
    return {f"{name} {label}" for name, rest in lines for label in ["", *re.findall(r'(\w+)="', rest)]}


def outline(exchange):
    if exchange["path"] == "/metrics" and exchange["status"] == 200:
        return series(exchange["body"])
    return exchange["status"], exchange["type"], fields(documents(exchange))
