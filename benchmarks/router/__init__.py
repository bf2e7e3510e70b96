"""The router: its speed beside Dynamo's and Ray's indexes, failing workers, and replicas."""
