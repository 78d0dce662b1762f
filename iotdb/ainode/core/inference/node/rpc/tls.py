"""The node's TLS settings.

As in stock AINode, one PEM file holds both the node's certificate chain and those that it trusts.
"""

from __future__ import annotations

import functools
import logging
import ssl

from ...tuning import keys
from ...tuning.file import SettingsError
from ...tuning.settings import Settings

_log = logging.getLogger(__name__)


def tls_context(settings: Settings, server: bool) -> ssl.SSLContext | None:
    """Return a context that trusts the configured file alone, or None if TLS is off.

    Names go unchecked, as in IoTDB, whose nodes often share a certificate. Raises SettingsError.
    """
    if not settings[keys.TLS]:
        return None
    certificate = settings.path("ain_thrift_ssl_cert_file")
    key = settings["ain_thrift_ssl_key_file"] and settings.path("ain_thrift_ssl_key_file")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    # The file may hold a peer's own certificate without its authority's.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(certificate)
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        problem = f"ain_thrift_ssl_cert_file={certificate} with ain_thrift_ssl_key_file={key}"
        advice = "Name a PEM certificate chain and its unencrypted key."
        raise SettingsError([f"{problem} cannot be used: {error}. {advice}"]) from None
    return context


def rpc_tls_context(settings: Settings) -> ssl.SSLContext | None:
    """Return the RPC port's context, which asks for a certificate but does not require one."""
    if context := tls_context(settings, server=True):
        context.verify_mode = ssl.CERT_OPTIONAL
        context.sslobject_class = _LoggedHandshake
    return context


class _LoggedHandshake(ssl.SSLObject):
    """Logs an untrusted certificate, for which asyncio would drop the caller in silence."""

    def do_handshake(self) -> None:
        try:
            super().do_handshake()
        except ssl.SSLCertVerificationError as error:
            _log_untrusted_once(error.verify_message)
            raise


@functools.cache
def _log_untrusted_once(reason: str) -> None:
    _log.error(
        "A caller was turned away for its certificate (%s). If it is one of the cluster's nodes, "
        "add its certificate or its authority's to the end of ain_thrift_ssl_cert_file",
        reason,
    )
