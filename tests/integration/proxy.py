"""A TCP proxy on loopback, which records HTTP requests and simulates an outage."""

import re
import socket
import struct
import threading
from contextlib import contextmanager, suppress

_REQUEST_LINE = re.compile(rb"(GET|PUT|HEAD|POST|DELETE) (/\S*) HTTP/1\.1\r\n")


class Proxy:
    def __init__(self, target_port):
        self.requests = []  # (method, path)
        self.refused_count = 0
        self._target_port = target_port
        self._is_available = True
        self._connections = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.begin_outage()

    def begin_outage(self):
        """End the open connections, and reset new ones."""
        self._is_available = False
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def end_outage(self):
        self._is_available = True

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError):
            if not self._is_available:
                self.refused_count += 1
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return
            with socket.create_connection(("127.0.0.1", self._target_port)) as server:
                self._connections |= {client, server}
                responses = threading.Thread(target=self._copy, args=[server, client], daemon=True)
                responses.start()
                self._copy(client, server)
                responses.join()
                self._connections -= {client, server}

    def _copy(self, source, target):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if match := _REQUEST_LINE.match(data):
                    self.requests.append((match[1].decode(), match[2].decode()))
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


@contextmanager
def start_proxy(target_port):
    proxy = Proxy(target_port)
    try:
        yield proxy
    finally:
        proxy.close()
