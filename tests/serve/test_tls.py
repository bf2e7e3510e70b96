"""HTTPS on the clients' side."""

import ssl
import subprocess

import aiohttp
import pytest

from radixlib.serve._command import reload
from tests.support.serve.mocks import WORDS, chat_body, in_fleet


def issue(folder):
    """Writes a new certificate for the server, and returns a client's context that trusts it."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    name = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *name], cwd=folder, check=True, capture_output=True)
    return ssl.create_default_context(cafile=folder / "cert.pem")


async def chat(fleet, context):
    status, text = await fleet.post("/v1/chat/completions", chat_body(), ssl=context, headers={"Connection": "close"})
    assert status == 200 and all(word in text for word in WORDS)


@pytest.mark.usefixtures("either_path")
@in_fleet
async def test_streams_are_encrypted_and_a_renewed_certificate_is_taken_on_a_reload(fleet, tmp_path):
    first = issue(tmp_path)
    await fleet.start(None, flags=f"--tls-cert-path {tmp_path}/cert.pem --tls-key-path {tmp_path}/key.pem")
    await chat(fleet, first)
    async with aiohttp.ClientSession() as plain:
        with pytest.raises(aiohttp.ClientError):
            await plain.get(fleet.url.replace("https", "http") + "/health")

    old_key = (tmp_path / "key.pem").read_bytes()
    issue(tmp_path)
    (tmp_path / "key.pem").write_bytes(old_key)  # a renewal that is half done
    reload(fleet.server, fleet.options)
    await chat(fleet, first)

    renewed = issue(tmp_path)
    reload(fleet.server, fleet.options)
    await chat(fleet, renewed)
    with pytest.raises(aiohttp.ClientConnectorCertificateError):
        await chat(fleet, first)
