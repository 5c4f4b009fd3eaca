"""TLS with a throwaway certificate that is bound to RANKCALL_TOKEN.

No authority vouches for the certificate. Inside the encrypted connection each side sends an HMAC of it, keyed by the
token. Someone in the middle must show a certificate of their own, for which they cannot make that HMAC.
"""

import asyncio
import datetime
import functools
import hashlib
import hmac
import os
import socket
import ssl
import tempfile

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rankcall.wire.link import WrongToken

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_PROOF = hashlib.sha256().digest_size


class Token:
    def __init__(self, secret: str) -> None:
        # Stretched, because an impostor at the main address receives a proof against which it could try guesses.
        self._key = hashlib.pbkdf2_hmac("sha256", os.fsencode(secret), b"rankcall token", 50_000)

    async def call(self, sock: socket.socket) -> Streams:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        reader, writer = await asyncio.open_connection(sock=sock, ssl=context, server_hostname="")
        certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        writer.write(self._proof(b"caller", certificate))
        if not await _hears(reader, writer, self._proof(b"answerer", certificate)):
            writer.close()
            raise WrongToken("the two have different values of RANKCALL_TOKEN")
        return reader, writer

    async def answer(self, sock: socket.socket) -> Streams:
        context, certificate = self._identity
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, sock, ssl=context)
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        if not await _hears(reader, writer, self._proof(b"caller", certificate)):
            writer.write(bytes(_PROOF))  # Tells the caller that it was refused, and nothing about the token.
            writer.close()
            raise WrongToken("the two have different values of RANKCALL_TOKEN")
        writer.write(self._proof(b"answerer", certificate))
        return reader, writer

    def _proof(self, role: bytes, certificate: bytes) -> bytes:
        return hmac.digest(self._key, role + certificate, "sha256")

    @functools.cached_property
    def _identity(self) -> tuple[ssl.SSLContext, bytes]:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "rankcall")])
        now = datetime.datetime.now(datetime.timezone.utc)
        builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now, now)
        certificate = builder.sign(key, hashes.SHA256())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        # ssl loads keys only from files, so the key is written under a password that never leaves this process.
        password, pem = os.urandom(32).hex().encode(), serialization.Encoding.PEM
        sealed = serialization.BestAvailableEncryption(password)
        with tempfile.NamedTemporaryFile() as file:
            file.write(
                certificate.public_bytes(pem) + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, sealed)
            )
            file.flush()
            context.load_cert_chain(file.name, password=password)
        return context, certificate.public_bytes(serialization.Encoding.DER)


async def _hears(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, proof: bytes) -> bool:
    try:
        return hmac.compare_digest(await reader.readexactly(_PROOF), proof)
    except BaseException:
        writer.transport.abort()
        raise
