"""A TCP proxy in front of a server on the loopback address, which fails as networks do."""

import contextlib
import dataclasses
import re
import socket
import struct
import threading
import time

_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) /\S* HTTP/1\.1\r\n")


@dataclasses.dataclass
class Fault:
    pattern: str
    action: object
    skip: int
    times: int
    hits: int = 0


class Proxy:
    def __init__(self, server_port):
        self._server_port = server_port
        self._reserved = socket.socket()  # It keeps the port ours while connections are refused.
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self.requests = []
        """The first line and the headers of each request."""
        self.bytes_per_second = None
        """In each direction, over all connections together."""
        self._free_at = {"up": 0.0, "down": 0.0}
        self._faults, self._sockets, self._timers = [], set(), []
        self._lock = threading.RLock()
        self._listener = None

    def __enter__(self):
        self.come_back()
        return self

    def __exit__(self, *_):
        for timer in self._timers:
            timer.cancel()
            timer.join()
        self.go_down()
        self._reserved.close()

    def on(self, pattern, action, *, skip=0, times=1):
        """Spoil requests whose first line matches, after letting `skip` of them through.

        `action` is a status to answer with, a function to call first, "reset", "close", "hang", or one for a request
        that the server carries out: "lose answer", "cut answer" or "stall answer".
        """
        self._faults.append(fault := Fault(pattern, action, skip, times))
        return fault

    def go_down(self, seconds=None):
        """Break every connection, and refuse new ones."""
        with self._lock:
            self._listener = None
            for each in list(self._sockets):
                self._close(each)
        if seconds is not None:
            self._timers.append(timer := threading.Timer(seconds, self.come_back))
            timer.start()

    def come_back(self):
        with self._lock:
            if self._listener is None:
                self._listener = socket.create_server(("127.0.0.1", self.port), backlog=128)
                self._sockets.add(self._listener)
                threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()

    def _close(self, connection, *, reset=True):
        with self._lock, contextlib.suppress(OSError), connection:
            self._sockets.discard(connection)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
            connection.shutdown(socket.SHUT_RD if reset else socket.SHUT_RDWR)  # This wakes a thread that reads it.

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                client = listener.accept()[0]
                with self._lock:
                    if listener is not self._listener:
                        return self._close(client)
                    server = socket.create_connection(("127.0.0.1", self._server_port))
                    self._sockets |= {client, server}
                answer_faults = []
                for each, pump in ((client, self._pass_requests), (server, self._pass_answers)):
                    with contextlib.suppress(OSError):
                        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._run, args=(pump, client, server, answer_faults), daemon=True).start()
        return None

    def _run(self, pump, client, server, answer_faults):
        with contextlib.suppress(OSError):
            pump(client, server, answer_faults)
        self._close(client, reset=False)
        self._close(server, reset=False)

    def _pass_requests(self, client, server, answer_faults):
        while data := self._receive(client, "up"):
            action = self._action_for(data) if _REQUEST.match(data) else None
            if callable(action):
                action()
            elif isinstance(action, int):
                client.sendall(b"HTTP/1.1 %d Fault\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % action)
            elif action == "reset":
                self._close(client)
            elif action and action.endswith("answer"):
                answer_faults.append(action)
            if isinstance(action, int) or action == "hang":
                while client.recv(1 << 20):
                    pass
                return
            if action in ("reset", "close"):
                return
            server.sendall(data)

    def _pass_answers(self, client, server, answer_faults):
        while data := self._receive(server, "down"):
            if answer_faults:
                if answer_faults != ["lose answer"]:
                    client.sendall(data[: data.index(b"\r\n\r\n") + 5])
                while answer_faults == ["stall answer"] and server.recv(1 << 20):
                    pass
                return
            client.sendall(data)

    def _action_for(self, data):
        head = data.partition(b"\r\n\r\n")[0].decode("latin-1")
        with self._lock:
            self.requests.append(head)
            for fault in self._faults:
                if fault.hits < fault.times and re.search(fault.pattern, head.splitlines()[0]):
                    fault.skip -= 1
                    if fault.skip < 0:
                        fault.hits += 1
                        return fault.action
        return None

    def _receive(self, connection, direction):
        data = connection.recv(1 << 14 if self.bytes_per_second else 1 << 20)
        if rate := self.bytes_per_second:
            with self._lock:
                due = self._free_at[direction] = max(self._free_at[direction], time.monotonic()) + len(data) / rate
            time.sleep(max(0, due - time.monotonic()))
        return data
