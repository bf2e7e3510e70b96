"""The gateway's flags that mean nothing to a library: sockets, probes, timers, retries, storage and the like."""

_NAMES = """
api-key backend ca-cert-paths cb-window-duration-secs chat-template client-cert-path client-key-path
control-plane-api-keys control-plane-audit-enabled cors-allowed-origins decode-selector disable-audit-logging
disable-health-check disable-retries disable-tokenizer-autoload dp-aware dp-minimum-tokens-scheduler enable-igw
enable-mesh enable-trace enable-wasm encode encode-policy encode-selector epd-disaggregation eviction-interval
eviction-interval-secs health-check-endpoint health-check-interval-secs health-check-port health-check-timeout-secs
health-failure-threshold health-success-threshold history-backend host jwt-audience jwt-issuer jwt-jwks-uri
jwt-role-claim jwt-role-mapping log-dir log-json log-level max-concurrent-requests max-payload-size mcp-config-path
mesh-advertise-host mesh-host mesh-peer-urls mesh-port mesh-server-name model model-id-from model-path
multimodal-shm-min-bytes multimodal-tensor-transport oracle-connect-descriptor oracle-dsn oracle-external-auth
oracle-password oracle-pool-max oracle-pool-min oracle-pool-timeout-secs oracle-tns-alias oracle-user oracle-username
oracle-wallet-path otlp-traces-endpoint port postgres-db-url postgres-pool-max postgres-pool-max-size prefill-selector
prometheus-duration-buckets prometheus-host prometheus-port queue-size queue-timeout-secs rate-limit-tokens-per-second
reasoning-parser redis-pool-max redis-pool-max-size redis-retention-days redis-url remove-unhealthy-workers
request-id-headers request-timeout-secs retry-backoff-multiplier retry-initial-backoff-ms retry-jitter-factor
retry-max-backoff-ms retry-max-retries router-disable-arg-fallback router-selector schema-config selector
service-discovery service-discovery-namespace service-discovery-port shutdown-grace-period-secs
storage-context-headers storage-hook-wasm-path tls-cert-path tls-key-path tokenizer-cache-enable-l0
tokenizer-cache-enable-l1 tokenizer-cache-l0-max-entries tokenizer-cache-l1-max-memory tokenizer-path tool-call-parser
worker-startup-check-interval worker-startup-timeout-secs
"""
SERVER_FLAGS = frozenset(_NAMES.split())
