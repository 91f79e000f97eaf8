"""Importing this keeps one broken TLS connection from breaking the others of its thread.

When a socket call fails inside OpenSSL, Python raises the error but leaves it in the thread's error queue.
The next read that would block, on any connection, then fails with it. Dask serves all its connections from
one thread, so a peer that hangs up could cost the scheduler a worker or its client. Dask can preload this.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any


def _leaving_no_error(operation: Callable[..., Any]) -> Any:
    @wraps(operation)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        try:
            return operation(*arguments, **keywords)
        except OSError as error:
            if not isinstance(error, ssl.SSLError):
                # Python has no call that empties the queue, but does empty it when it raises an SSLError.
                with suppress(ssl.SSLError):
                    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")
            raise

    return guarded


class _Socket(ssl.SSLSocket):
    do_handshake = _leaving_no_error(ssl.SSLSocket.do_handshake)
    read = _leaving_no_error(ssl.SSLSocket.read)
    send = _leaving_no_error(ssl.SSLSocket.send)


ssl.SSLContext.sslsocket_class = _Socket
