"""Certificate authorities of the platform's own, and the TLS contexts that they or given files make."""

import ipaddress
import ssl
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from rvp.core.errors import InvalidInputError
from rvp.host.durable import write_whole

# Agents trust a key, not a date: a PC with a wrong clock must still connect.
ALWAYS = (datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC))
WEB_CERTIFICATE_LIFE = timedelta(days=90)


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, valid: tuple[datetime, datetime], *, authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(True, False, False, False, False, authority, authority, False, False)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(valid[0])
        .not_valid_after(valid[1])
        .add_extension(x509.BasicConstraints(authority, 0 if authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


@dataclass(frozen=True)
class Authority:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def open(cls, path: Path, name: str) -> "Authority":
        """Reads the key and certificate from one file, which is made on first use."""
        if not path.exists():
            new = ec.generate_private_key(ec.SECP256R1())
            draft = _draft(_name(name), new, ALWAYS, authority=True).issuer_name(_name(name))
            write_whole(path, _key_pem(new) + draft.sign(new, hashes.SHA256()).public_bytes(Encoding.PEM))
        key = load_pem_private_key(path.read_bytes(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return cls(key, x509.load_pem_x509_certificate(path.read_bytes()))

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(Encoding.PEM)

    def equip(self, context: ssl.SSLContext, hosts: Iterable[str], valid: tuple[datetime, datetime]) -> None:
        """Gives the context a new key, and a certificate for it that names `hosts`."""
        key = ec.generate_private_key(ec.SECP256R1())
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        certificate = (
            _draft(_name("RVP server"), key, valid, authority=False)
            .issuer_name(self.certificate.subject)
            .add_extension(issuer, critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName(map(_alternative_name, hosts)), critical=False)
            .sign(self.key, hashes.SHA256())
        )
        with tempfile.NamedTemporaryFile() as file:
            file.write(_key_pem(key) + certificate.public_bytes(Encoding.PEM))
            file.flush()
            context.load_cert_chain(file.name)


def server_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    return context


def equip_from_files(context: ssl.SSLContext, certificate: Path, key: Path) -> None:
    try:
        # A spare context goes first: a pair that fails half way would leave the live one unusable.
        for target in (server_context(), context):
            target.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InvalidInputError(
            f"cannot use tls_cert {certificate} with tls_key {key}: {error.strerror or error}; "
            "they must be a PEM certificate chain and its unencrypted key"
        ) from None
