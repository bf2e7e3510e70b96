"""The gateway's flags that a router accepts and ignores, from sglang-router 0.3.2 and smg 1.9.0 to 1.13.0.

Nearly all concern a server: sockets, probes, timers, retries and storage. A few tune rules that are not built in here.
"""

_NAMES = """
api-key backend ca-cert-paths cache-boundaries cache-index cache-ttl-secs cb-window-duration-secs chat-template
client-cert-path client-key-path control-plane-api-keys control-plane-audit-enabled cors-allowed-origins decode-selector
disable-audit-logging disable-health-check disable-load-monitoring disable-retries disable-tokenizer-autoload
disable-worker-overload-protection discovery-check-interval-secs discovery-file discovery-provider dp-aware
dp-minimum-tokens-scheduler drain-settle-secs enable-igw enable-mesh enable-rl enable-trace enable-wasm encode
encode-policy encode-selector engine-metrics epd-disaggregation eviction-interval eviction-interval-secs
header-read-timeout-secs health-check-endpoint health-check-interval-secs health-check-port health-check-timeout-secs
health-failure-threshold health-success-threshold history-backend history-memory-max-items history-memory-max-responses
history-memory-retention-secs host idle-connection-timeout-secs jemalloc-prof-dir job-queue-capacity
job-queue-concurrency jwt-audience jwt-issuer jwt-jwks-uri jwt-role-claim jwt-role-mapping kv-connector-annotation
kv-engine-id-annotation kv-index kv-indexer-max-entries kv-indexer-ttl-secs least-load-max-waiting-requests log-dir
log-json log-level log-mm-timing long-pool-max-load long-prefill-indices long-prefill-threshold max-background-responses
max-buffered-request-bytes max-concurrent-requests max-payload-size mcp-config-path mesh-advertise-host mesh-host
mesh-peer-urls mesh-port mesh-server-name mesh-tls-ca-cert mesh-tls-cert mesh-tls-key mini-lb
mm-allow-private-media-hosts mm-allowed-media-domains mm-per-request-image-limit mm-pixel-cache-mb mm-pixel-rdma
mm-processing model model-alias model-id-from model-path multimodal-max-inflight-bytes multimodal-shm-min-bytes
multimodal-tensor-transport no-remove-unhealthy-workers no-worker-auto-recovery oracle-connect-descriptor oracle-dsn
oracle-external-auth oracle-password oracle-pool-max oracle-pool-min oracle-pool-timeout-secs oracle-tns-alias
oracle-user oracle-username oracle-wallet-path otlp-traces-endpoint overlap-decay parser pd-admission-wait-secs
pd-pairing-mode port postgres-db-url postgres-op-timeout-secs postgres-pool-max postgres-pool-max-size
power-of-two-load-metric prefill-max-inflight-requests-per-worker prefill-queue-size prefill-queue-timeout-secs
prefill-selector prefix-hash-balance-abs-threshold priority-scheduler-config priority-scheduler-default-max-class
priority-scheduler-enabled priority-scheduler-tenant-metric-top-n prometheus-duration-buckets prometheus-host
prometheus-port queue-size queue-timeout-secs rate-limit-tokens-per-second rdma-listen-ip rdma-slot-ttl-s
reasoning-parser redis-op-timeout-secs redis-pool-max redis-pool-max-size redis-retention-days redis-url
remove-unhealthy-workers request-id-headers request-timeout-secs retry-backoff-multiplier retry-initial-backoff-ms
retry-jitter-factor retry-max-backoff-ms retry-max-retries rl-control-timeout-secs rl-fanout-concurrency
router-disable-arg-fallback router-selector routing-key-headers runtime runtime-worker-threads schema-config
selection-accounting-ttl-ms selection-policy selection-temperature selector service-discovery
service-discovery-namespace service-discovery-port short-pool-max-load shutdown-grace-period-secs sse-keepalive-secs
storage-context-headers storage-hook-wasm-path stream-body-stall-timeout-secs stream-request-bodies-over tenant-api-key
tenant-header-name tenant-rate-limit-config tenant-rate-limit-enabled tls-cert-path tls-key-path
tokenizer-cache-enable-l0 tokenizer-cache-enable-l1 tokenizer-cache-l0-max-entries tokenizer-cache-l0-max-memory
tokenizer-cache-l1-max-memory tokenizer-path tool-call-parser trust-tenant-header upstream-http2
upstream-pool-idle-timeout-secs webrtc-bind-addr webrtc-stun-server worker-auto-recovery worker-overload-protection
worker-overload-shed worker-overload-token-usage worker-overload-waiting-requests worker-stale-secs worker-stall-secs
worker-startup-check-interval worker-startup-delay worker-startup-timeout-secs worker-warmup-blocks
worker-warmup-divert-every worker-warmup-secs worker-warmup-share worker-warmup-thin-ratio worker-wedge-secs
zmq-engine-count
"""
IGNORED_FLAGS = frozenset(_NAMES.split())
