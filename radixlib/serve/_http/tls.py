"""The server's own certificate."""

import ssl

from radixlib import ConfigError


def server_context(cert_path: str, key_path: str) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    load_certificate(context, cert_path, key_path)
    return context


def load_certificate(context: ssl.SSLContext, cert_path: str, key_path: str) -> None:
    try:
        context.load_cert_chain(cert_path, key_path, password=b"")  # or OpenSSL would ask for one on the terminal
    except OSError as error:
        wanted = "a PEM certificate and its unencrypted key"
        raise ConfigError(f"{cert_path} and {key_path} must be {wanted}: {error.strerror or error}") from None
