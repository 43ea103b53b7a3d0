"""A real MinIO server on localhost, and a relay to it that can be slowed down or cut."""

import contextlib
import os
import socket
import socketserver
import subprocess
import threading
import time
import urllib.request

KEY, SECRET = "dummy-key", "dummy-secret"


def options_for(port, secret=SECRET):
    return {
        "endpoint_url": f"http://127.0.0.1:{port}",
        "key": KEY,
        "secret": secret,
        "client_kwargs": {"region_name": "us-east-1"},
        # The driver's own retries would only make the tests slow.
        "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Minio:
    def __init__(self, program, folder):
        self.program, self.folder, self.port = program, folder, free_port()
        self.options = options_for(self.port)

    def start(self):
        settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
        self.process = subprocess.Popen(
            [self.program, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", "data"],
            cwd=self.folder,
            env={"HOME": str(self.folder), "PATH": os.defpath}
            | {f"MINIO_{name}": value for name, value in settings.items()},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while True:
            assert self.process.poll() is None, "MinIO did not start."
            with contextlib.suppress(OSError):
                return direct.open(f"http://127.0.0.1:{self.port}/minio/health/cluster").close()
            time.sleep(0.05)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Relay(socketserver.ThreadingTCPServer):
    """Counts the bytes on their way to the server. `on_data` may hold them up."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.sent, self.on_data = port, 0, lambda data: None
        self.options = options_for(self.server_address[1])
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as upstream:
            for each in (upstream, self.request):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.pipe, args=(upstream, self.request), daemon=True).start()
            self.pipe(self.request, upstream)

    def pipe(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source is self.request:
                    self.server.sent += len(data)
                    self.server.on_data(data)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
