"""The gateway's certificate, which is read again when it is renewed."""

import contextlib
import logging
import ssl
from pathlib import Path
from typing import NoReturn

from tritok.errors import TritokError

log = logging.getLogger(__name__)


class Certificate:
    """Raises `TritokError` for files that cannot be used."""

    def __init__(self, chain: Path, key: Path) -> None:
        self._chain, self._key = chain, key
        self._content = self._read()
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._load(self.context)

    def refresh(self) -> None:
        """New connections get the files' present certificate, if that is a good one."""
        content = self._read()
        if content == self._content:
            return
        self._content = content
        try:
            # A load that fails would leave the context without a key.
            self._load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
            self._load(self.context)
        except TritokError as error:
            log.warning("warning: %s The last certificate stays in use.", error)
        else:
            log.info("The gateway now uses the new certificate in %s.", self._chain)

    def _read(self) -> bytes:
        with contextlib.suppress(OSError):
            return self._chain.read_bytes() + self._key.read_bytes()
        return b""

    def _load(self, context: ssl.SSLContext) -> None:
        for flag, path in (("--tls-cert", self._chain), ("--tls-key", self._key)):
            try:
                path.read_bytes()
            except OSError as error:
                raise TritokError(f"{flag} {path} cannot be read: {error.strerror}.") from None
        try:
            context.load_cert_chain(self._chain, self._key, self._refuse_password)
        except OSError as error:
            raise TritokError(
                f"--tls-cert {self._chain} and --tls-key {self._key} cannot be used ({error}). "
                "Give a certificate and its own private key, both in PEM form."
            ) from None

    def _refuse_password(self) -> NoReturn:
        raise TritokError(f"--tls-key {self._key} has a password. Remove it with `openssl pkey`.")
