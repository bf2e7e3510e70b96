"""The trace formats, one module each. To add one, subclass `Format` and list it here."""

from radixlib.replay._reading.formats.agent_sessions import AgentSessions
from radixlib.replay._reading.formats.aibrix import AIBrix
from radixlib.replay._reading.formats.aiperf import AIPerfText
from radixlib.replay._reading.formats.bailian import Bailian
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.formats.llm_serving_sim import LLMServingSim
from radixlib.replay._reading.formats.mooncake import Mooncake
from radixlib.replay._reading.formats.opentelemetry import OpenTelemetry
from radixlib.replay._reading.formats.request_log import RequestLog
from radixlib.replay._reading.formats.serve_log import ServeLog
from radixlib.replay._reading.formats.sglang import SGLangLog
from radixlib.replay._reading.formats.sharegpt import ShareGPT

# The first that recognises a trace's first row reads the whole trace.
FORMATS: tuple[type[Format], ...] = (
    ServeLog,
    LLMServingSim,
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
