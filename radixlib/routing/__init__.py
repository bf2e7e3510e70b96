"""The router: workers, pools, policies and their configuration."""

import radixlib.routing.policies  # noqa: F401  (registers the built-in names)
