import datetime
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

import micefleet.cluster.dask_workers  # noqa: F401


@pytest.fixture
def connect(tmp_path):
    key, name = ed25519.Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=test")
    today = datetime.datetime.now(datetime.UTC)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, today, today).sign(key, None)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "pem").write_bytes(certificate.public_bytes(pem) + private)
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    server.load_cert_chain(tmp_path / "pem")
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE

    def pair():
        near, far = socket.socketpair()
        other = pool.submit(client.wrap_socket, far)
        own = stack.enter_context(server.wrap_socket(near, server_side=True))
        return own, stack.enter_context(other.result())

    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        yield pair


@pytest.mark.parametrize("use", [lambda end: end.send(b"x"), lambda end: end.recv_into(bytearray(1))])
def test_a_peer_that_hangs_up_leaves_other_connections_alone(connect, use):
    (broken, gone), (sound, peer) = connect(), connect()
    gone.close()
    with pytest.raises(ConnectionError):
        use(broken)

    sound.setblocking(False)
    with pytest.raises(ssl.SSLWantReadError):
        sound.recv(1)
    peer.send(b"x")
    assert sound.recv(1) == b"x"
