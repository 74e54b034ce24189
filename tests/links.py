"""A link to the tests' S3 server that can be down or slow, and that notes what passes."""

import contextlib
import socket
import threading
import time
import urllib.parse


class Link:
    def __init__(self):
        self.is_down, self.bytes_per_second, self.ignores_conditions = False, None, False
        self.requests, self.sent = [], 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.env = {"AWS_ENDPOINT": f"http://127.0.0.1:{self._listener.getsockname()[1]}"}
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", 8333))
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for ends in ((client, server, self._up), (server, client, self._down)):
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _up(self, content):
        self.sent += len(content)
        if content.startswith((b"GET ", b"PUT ")):
            self.requests.append(urllib.parse.unquote(content.partition(b" HTTP/")[0].decode()))
        time.sleep(len(content) / self.bytes_per_second if self.bytes_per_second else 0)
        return content

    def _down(self, content):
        refusal = b"HTTP/1.1 412 Precondition Failed"
        return content.replace(refusal, b'HTTP/1.1 200 OK\r\nETag: "1"') if self.ignores_conditions else content

    def _pass(self, source, destination, change):
        with contextlib.suppress(OSError):
            while (content := source.recv(2**16)) and not self.is_down:
                destination.sendall(change(content))
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)
        source.close()

    def fetched(self, word):
        return [each for each in self.requests if each.startswith("GET") and word in each]

    def close(self):
        self._listener.close()
