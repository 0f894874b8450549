"""The one-time token that joins a PC: where the platform is, which key it has, and a secret."""

import base64
import hashlib

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from rvp.core.errors import InvalidInputError

TOKEN_PREFIX = "rvpjoin1_"
MAX_TOKEN_CHARS = 1000


class JoinToken(msgspec.Struct, frozen=True, array_like=True):
    gateway_url: str
    fingerprint: bytes
    secret: bytes

    def __str__(self) -> str:
        return TOKEN_PREFIX + base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode().rstrip("=")


def parse_join_token(text: str) -> JoinToken:
    text = "".join(text[:MAX_TOKEN_CHARS].split())  # A terminal or an e-mail may have wrapped it.
    try:
        if text.startswith(TOKEN_PREFIX):
            packed = base64.urlsafe_b64decode(text.removeprefix(TOKEN_PREFIX) + "==")
            token = msgspec.msgpack.decode(packed, type=JoinToken)
            if token.gateway_url.startswith("https://"):
                return token
    except (ValueError, msgspec.DecodeError):
        pass
    raise InvalidInputError(
        "that is not a whole enrolment token; copy the line that `rvp machine add` prints"
    )


def fingerprint_of(certificate: x509.Certificate) -> bytes:
    key = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(key).digest()
