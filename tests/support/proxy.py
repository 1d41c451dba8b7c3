"""A loopback forward proxy that serves HTTP, CONNECT and SOCKS5 on one port."""

import base64
import contextlib
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"
SOCKS_VERSION = b"\x05"


class LoopbackProxy(socketserver.ThreadingTCPServer):
    """Runs in threads, so it serves async tests and subprocesses. It connects only to 127.0.0.1.

    Example:
        with LoopbackProxy(hosts={"media.example": port}) as proxy:
            proxy.set_environment(monkeypatch)

    `hosts` maps each name that only the proxy can resolve to a loopback port, or to None to keep the
    requested port. `refusal_status` makes it refuse every request. `requests` lists `(method, host)`, where
    the method of a tunnel is CONNECT or SOCKS5. `credentials` lists the `user:password` values received.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, hosts=None, refusal_status=None):
        super().__init__((LOOPBACK, 0), _ProxyHandler)
        self.hosts = {LOOPBACK: None} | (hosts or {})
        self.refusal_status = refusal_status
        self.requests = []
        self.credentials = []
        self.address = f"{LOOPBACK}:{self.server_address[1]}"
        self.url = f"http://{self.address}"
        self.socks_url = f"socks5://{self.address}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def set_environment(self, monkeypatch):
        """Route HTTP and HTTPS through this proxy, with no exceptions."""
        set_proxy_variables(monkeypatch, HTTP_PROXY=self.url, HTTPS_PROXY=self.url)

    def connect_upstream(self, method, host, port):
        """Return a socket to `host`, or None if the request is refused or the host is unreachable."""
        self.requests.append((method, host))
        if self.refusal_status or host not in self.hosts:
            return None
        with contextlib.suppress(OSError):
            return socket.create_connection((LOOPBACK, self.hosts[host] or port))
        return None


def set_proxy_variables(monkeypatch, **variables):
    """Replace all proxy environment variables with `variables`."""
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


class _ProxyHandler(socketserver.StreamRequestHandler):
    rbufsize = 0  # Bytes after the headers must stay in the socket for `_relay_bytes`.

    def handle(self):
        with contextlib.suppress(OSError):
            if first_byte := self.request.recv(1, socket.MSG_PEEK):
                upstream = self._accept_socks() if first_byte == SOCKS_VERSION else self._accept_http()
                if upstream:
                    with upstream:
                        self._relay_bytes(upstream)

    def _accept_http(self):
        method, target, version = self.rfile.readline().decode().split()
        headers = []
        while line := self.rfile.readline().decode("latin-1").strip():
            name = line.partition(":")[0].lower()
            if name == "proxy-authorization":
                self.server.credentials.append(base64.b64decode(line.split()[-1]).decode())
            elif name != "connection":
                headers.append(line)
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        upstream = self.server.connect_upstream(method, url.hostname, url.port or 80)
        if not upstream:
            self.request.sendall(
                b"HTTP/1.1 %d Refused\r\nContent-Type: text/html\r\nConnection: close\r\n\r\n<h1>Refused</h1>"
                % (self.server.refusal_status or 502)
            )
        elif method == "CONNECT":
            self.request.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
        else:
            path = url._replace(scheme="", netloc="").geturl() or "/"
            # One request per connection, because the next one may be for another host.
            lines = [f"{method} {path} {version}", *headers, "Connection: close", "", ""]
            upstream.sendall("\r\n".join(lines).encode("latin-1"))
        return upstream

    def _accept_socks(self):
        self._read_bytes(1)
        if 2 in self._read_field():  # RFC 1929 authentication
            self.request.sendall(b"\x05\x02")
            self._read_bytes(1)
            self.server.credentials.append(f"{self._read_field().decode()}:{self._read_field().decode()}")
            self.request.sendall(b"\x01\x00")
        else:
            self.request.sendall(b"\x05\x00")
        is_ipv4 = self._read_bytes(4)[3] == 1
        host = socket.inet_ntoa(self._read_bytes(4)) if is_ipv4 else self._read_field().decode()
        upstream = self.server.connect_upstream("SOCKS5", host, int.from_bytes(self._read_bytes(2)))
        self.request.sendall(SOCKS_VERSION + (b"\x00" if upstream else b"\x02") + b"\x00\x01" + bytes(6))
        return upstream

    def _read_bytes(self, count):
        return self.request.recv(count, socket.MSG_WAITALL)

    def _read_field(self):
        return self._read_bytes(self._read_bytes(1)[0])

    def _relay_bytes(self, upstream):
        peers = {self.request: upstream, upstream: self.request}
        while True:
            for source in select.select(list(peers), [], [])[0]:
                if not (data := source.recv(65536)):
                    return
                peers[source].sendall(data)
