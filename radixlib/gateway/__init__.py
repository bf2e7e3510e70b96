"""What an HTTP proxy does for each request, with no tie to any web framework."""

from radixlib.gateway._done_scanner import DoneScanner
from radixlib.gateway._watcher import AnswerWatcher
from radixlib.gateway.arguments import route_arguments
from radixlib.gateway.headers import forwardable_headers
from radixlib.gateway.ids import request_id
from radixlib.gateway.prompt import prompt_of
from radixlib.gateway.verdicts import report_error

__all__ = [
    "AnswerWatcher",
    "DoneScanner",
    "forwardable_headers",
    "prompt_of",
    "report_error",
    "request_id",
    "route_arguments",
]
