"""The server's settings. Each is the flag of the same name, and `radixlib serve --help` says what it means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from radixlib import Role, RouteQueue
from radixlib.gateway.arguments import MEDIA_TOKENS
from radixlib.gateway.retries import RetryPolicy

NO_LIMIT = 2**62


@dataclass(frozen=True, kw_only=True)
class Options:
    config: str | None = None
    router_flags: Sequence[str] = ()  # the words of the launch line that are not the server's own
    capacity: int | None = None
    model_alias: Mapping[str, str] = field(default_factory=dict)
    media_tokens: int = MEDIA_TOKENS
    routing_key_headers: Sequence[str] = ("X-SMG-Routing-Key",)
    kv_events_port: int | None = None
    kv_replay_port: int | None = None
    disable_kv_events: bool = False
    kv_connector: str | None = None
    max_local_prefill_tokens: int = 512

    service_discovery: bool = False
    selector: Sequence[str] = ()
    prefill_selector: Sequence[str] = ()
    decode_selector: Sequence[str] = ()
    service_discovery_port: int = 80
    service_discovery_namespace: str | None = None
    kube_service_account: str = "/var/run/secrets/kubernetes.io/serviceaccount"

    host: str = "127.0.0.1"
    port: int = 30000
    api_key: Sequence[str] = field(default=(), repr=False)
    tenant_api_key: Sequence[str] = field(default=(), repr=False)
    tenant_api_key_file: str | None = None
    worker_api_key: str | None = field(default=None, repr=False)
    tls_cert_path: str | None = None
    tls_key_path: str | None = None
    request_log: str | None = None
    cors_allowed_origins: Sequence[str] = ()
    prometheus_host: str = "127.0.0.1"
    prometheus_port: int | None = None
    max_payload_size: int = 32 * 2**20
    max_buffered_size: int = 2**30
    max_concurrent_requests: int = 4096
    shutdown_grace_period_secs: float = 180
    relay_threads: int | None = None
    log_level: str = "info"

    queue: bool = False
    queue_size: int = 10_000
    queue_timeout_secs: float | None = None
    sync: str | None = field(default=None, repr=False)
    sync_key: str = "radixlib"

    request_timeout_secs: float = 1800
    connect_timeout_secs: float = 5
    token_timeout_secs: float = 300
    retry_max_retries: int = 5
    retry_initial_backoff_ms: float = 50
    retry_backoff_multiplier: float = 1.5
    retry_max_backoff_ms: float = 30_000
    retry_jitter_factor: float = 0.2
    disable_retries: bool = False

    health_check_endpoint: str = "/health"
    health_check_interval_secs: float = 10
    health_check_timeout_secs: float = 5
    health_failure_threshold: int = 3
    health_success_threshold: int = 2
    disable_health_check: bool = False
    load_monitor_interval: float = 5
    disable_load_monitoring: bool = False

    @property
    def selectors(self) -> dict[Role, Sequence[str]]:
        """The labels of each role's Pods. As in the gateways, those of split pools win."""
        if not self.service_discovery:
            return {}
        if self.prefill_selector or self.decode_selector:
            return {"prefill": self.prefill_selector, "decode": self.decode_selector}
        return {"regular": self.selector}

    @property
    def worker_key(self) -> str | None:
        return self.worker_api_key or next(iter(self.api_key), None)

    @property
    def has_tenants(self) -> bool:
        return bool(self.tenant_api_key) or self.tenant_api_key_file is not None

    @property
    def tls_files(self) -> tuple[str, str] | None:
        cert, key = self.tls_cert_path, self.tls_key_path
        return None if cert is None or key is None else (cert, key)

    @property
    def max_open_requests(self) -> int:
        """Those in the queue come on top."""
        return min((self.max_concurrent_requests or NO_LIMIT) + self.queue * self.queue_size, NO_LIMIT)

    def longest_wait(self, is_streamed: bool) -> float:
        """In the queue. By default it leaves time for an answer, before the client or the server gives up."""
        usual = RouteQueue.KEPT_ALIVE_MAX_WAIT if is_streamed else RouteQueue.MAX_WAIT
        return self.queue_timeout_secs or min(usual, self.request_timeout_secs * 5 / 6)

    @property
    def retry_policy(self) -> RetryPolicy:
        return RetryPolicy(
            attempts=1 if self.disable_retries else self.retry_max_retries,
            first_wait=self.retry_initial_backoff_ms / 1000,
            wait_factor=self.retry_backoff_multiplier,
            longest_wait=self.retry_max_backoff_ms / 1000,
            jitter=self.retry_jitter_factor,
        )
