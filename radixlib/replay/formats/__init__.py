"""The trace formats, one module each. To add one, subclass `Format` and list it here."""

from radixlib.replay.formats.agent_sessions import AgentSessions
from radixlib.replay.formats.aibrix import AIBrix
from radixlib.replay.formats.aiperf import AIPerfText
from radixlib.replay.formats.bailian import Bailian
from radixlib.replay.formats.base import Format
from radixlib.replay.formats.mooncake import Mooncake
from radixlib.replay.formats.opentelemetry import OpenTelemetry
from radixlib.replay.formats.request_log import RequestLog
from radixlib.replay.formats.sglang import SGLangLog
from radixlib.replay.formats.sharegpt import ShareGPT

# The first that recognises a trace's first row reads the whole trace.
FORMATS: tuple[type[Format], ...] = (
    AIBrix,
    AgentSessions,
    Bailian,
    Mooncake,
    AIPerfText,
    RequestLog,
    SGLangLog,
    ShareGPT,
    OpenTelemetry,
)
