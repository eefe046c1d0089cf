"""The certificates of the HTTP and gRPC ports."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from headrace.errors import ConfigError


@dataclass(frozen=True)
class Tls:
    certfile: Path
    keyfile: Path  # may be the same file
    ca_certs: Path | None = None
    cert_reqs: int = ssl.CERT_NONE
    ciphers: str | None = None

    def context(self) -> ssl.SSLContext:
        """Raises ConfigError for a file that cannot serve."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.VerifyMode(self.cert_reqs)
        if self.cert_reqs and not self.ca_certs:
            raise ConfigError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against")
        for file in filter(None, (self.certfile, self.keyfile, self.ca_certs)):
            try:
                file.open("rb").close()  # OpenSSL's error would not say which file
            except OSError as error:
                raise ConfigError(f"cannot read {file}: {error.strerror}") from None
        try:
            problem = f"{self.certfile} and {self.keyfile} are not a certificate and its key, in PEM form"
            context.load_cert_chain(self.certfile, self.keyfile, self._refuse_password)
            if self.ca_certs:
                problem = f"{self.ca_certs} holds no certificate in PEM form"
                context.load_verify_locations(self.ca_certs)
            if self.ciphers:
                problem = f"--ssl-ciphers: {self.ciphers!r} selects no cipher"
                context.set_ciphers(self.ciphers)
        except ssl.SSLError:
            raise ConfigError(problem) from None
        return context

    def _refuse_password(self) -> NoReturn:
        raise ConfigError(f"{self.keyfile} is encrypted: give a key without a password")


class Pem(NamedTuple):
    """The files' contents, for gRPC."""

    key: bytes
    chain: bytes
    authorities: bytes | None


class Certificates:
    """What the ports present. After `reload` new connections get the new ones, and open ones go on."""

    def __init__(self, tls: Tls) -> None:
        self.tls = tls
        self.context = _Switch(ssl.PROTOCOL_TLS_SERVER)
        self.reload()

    def reload(self) -> None:
        tls = self.tls
        context = tls.context()
        authorities = tls.ca_certs.read_bytes() if tls.ca_certs else None
        self.pem = Pem(tls.keyfile.read_bytes(), tls.certfile.read_bytes(), authorities)
        self.context.current = context


class _Switch(ssl.SSLContext):
    """Stands for another context. One that was changed in place would keep its old authorities and sessions."""

    current: ssl.SSLContext

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.current.wrap_bio(*arguments, **options)
