"""The flags that a router accepts and ignores, from sglang-router 0.3.2, smg 1.9.0 to 1.13.0 and vllm-router 0.1.17.

Nearly all concern a server: sockets, probes, timers, retries and storage. A few tune rules that are not built in here.
"""

from collections.abc import Sequence

# By what they ask for. A server that dropped one would be less safe than its launch line says, or answer wrongly.
_PROTECTIVE = {
    "client keys": """
        tenant-api-key control-plane-api-keys jwt-audience jwt-issuer jwt-jwks-uri jwt-role-claim jwt-role-mapping
    """,
    "TLS": "tls-cert-path tls-key-path",
    "certificates for its workers": "ca-cert-paths client-cert-path client-key-path",
    "tenants that are kept apart": "trust-tenant-header storage-context-headers storage-hook-wasm-path",
    "a check of each request": "wasm-middleware wasm-middleware-route wasm-middleware-sha256",
    "an audit log": "control-plane-audit-enabled",
    "a limit on requests": """
        rate-limit-tokens-per-second tenant-rate-limit-enabled tenant-rate-limit-config priority-scheduler-enabled
        max-background-responses prefill-max-inflight-requests-per-worker worker-overload-shed
        max-buffered-request-bytes
    """,
    "a limit on slow clients": """
        header-read-timeout-secs idle-connection-timeout-secs stream-body-stall-timeout-secs
    """,
    "a limit on media": "mm-allowed-media-domains mm-per-request-image-limit",
    "responses that are kept in a database": "history-backend",
    "workers that encode media": "encode encode-selector epd-disaggregation",
}
_PROTECTION_OF = {flag: protection for protection, flags in _PROTECTIVE.items() for flag in flags.split()}
_VALUES_FOR_OFF = {
    "history-backend": ("memory", "none"),
    "prefill-max-inflight-requests-per-worker": ("0", "-1"),
    "rate-limit-tokens-per-second": ("0",),
}

_HARMLESS = """
api-key backend cache-boundaries cache-index cache-ttl-secs cb-window-duration-secs chat-template connect-timeout-secs
cors-allowed-origins decode-selector disable-audit-logging disable-health-check disable-load-monitoring disable-retries
disable-tokenizer-autoload disable-worker-overload-protection discovery-check-interval-secs discovery-file
discovery-provider dp-aware dp-minimum-tokens-scheduler drain-settle-secs enable-igw enable-mesh
enable-program-scheduling enable-rl enable-trace enable-wasm encode-policy engine-metrics eviction-interval
eviction-interval-secs health-check-endpoint health-check-interval-secs health-check-port health-check-timeout-secs
health-failure-threshold health-success-threshold history-memory-max-items history-memory-max-responses
history-memory-retention-secs host intra-node-data-parallel-size jemalloc-prof-dir job-queue-capacity
job-queue-concurrency kv-aware-session-affinity-ttl-secs kv-connector kv-connector-annotation kv-engine-id-annotation
kv-event-block-size kv-event-model kv-event-replay-source kv-event-source kv-index kv-indexer-max-entries
kv-indexer-ttl-secs kv-penalty-disk kv-penalty-external kv-penalty-host least-load-max-waiting-requests log-dir log-json
log-level log-mm-timing long-pool-max-load long-prefill-indices long-prefill-threshold max-concurrent-requests
max-payload-size mcp-config-path mesh-advertise-host mesh-host mesh-peer-urls mesh-port mesh-server-name
mesh-tls-ca-cert mesh-tls-cert mesh-tls-key mini-lb mm-allow-private-media-hosts mm-pixel-cache-mb mm-pixel-rdma
mm-processing model model-alias model-id-from model-path multimodal-max-inflight-bytes multimodal-shm-min-bytes
multimodal-tensor-transport no-remove-unhealthy-workers no-worker-auto-recovery oracle-connect-descriptor oracle-dsn
oracle-external-auth oracle-password oracle-pool-max oracle-pool-min oracle-pool-timeout-secs oracle-tns-alias
oracle-user oracle-username oracle-wallet-path otlp-traces-endpoint overlap-decay parser pd-admission-wait-secs
pd-kv-events pd-pairing-mode port postgres-db-url postgres-op-timeout-secs postgres-pool-max postgres-pool-max-size
power-of-two-load-metric prefill-queue-size prefill-queue-timeout-secs prefill-selector
prefix-hash-balance-abs-threshold priority-scheduler-config priority-scheduler-default-max-class
priority-scheduler-tenant-metric-top-n program-scheduling-config-json prometheus-duration-buckets prometheus-host
prometheus-port queue-size queue-timeout-secs rdma-listen-ip rdma-slot-ttl-s reasoning-parser redis-op-timeout-secs
redis-pool-max redis-pool-max-size redis-retention-days redis-url remove-unhealthy-workers request-id-headers
request-timeout-secs retry-backoff-multiplier retry-initial-backoff-ms retry-jitter-factor retry-max-backoff-ms
retry-max-retries rl-control-timeout-secs rl-fanout-concurrency router-disable-arg-fallback router-selector
router-temperature routing-key-headers runtime runtime-worker-threads schema-config selection-accounting-ttl-ms
selection-policy selection-temperature selector service-discovery service-discovery-namespace service-discovery-port
short-pool-max-load shutdown-grace-period-secs sse-keepalive-secs stream-request-bodies-over tenant-header-name
tokenizer-cache-enable-l0 tokenizer-cache-enable-l1 tokenizer-cache-l0-max-entries tokenizer-cache-l0-max-memory
tokenizer-cache-l1-max-memory tokenizer-path tool-call-parser upstream-http2 upstream-pool-idle-timeout-secs
vllm-discovery-address webrtc-bind-addr webrtc-stun-server worker-auto-recovery worker-overload-protection
worker-overload-token-usage worker-overload-waiting-requests worker-stale-secs worker-stall-secs
worker-startup-check-interval worker-startup-delay worker-startup-timeout-secs worker-warmup-blocks
worker-warmup-divert-every worker-warmup-secs worker-warmup-share worker-warmup-thin-ratio worker-wedge-secs
zmq-engine-count
"""
IGNORED_FLAGS = frozenset([*_HARMLESS.split(), *_PROTECTION_OF])


def protection_asked_by(flag: str, values: Sequence[str]) -> str | None:
    return None if " ".join(values) in _VALUES_FOR_OFF.get(flag, ()) else _PROTECTION_OF.get(flag)
