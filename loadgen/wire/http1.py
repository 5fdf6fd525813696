"""Inference over HTTP/1.1: one query at a time on each connection."""

import fcntl
import termios
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote

import httptools

from loadgen import status
from loadgen.address import Address
from loadgen.job import Job
from loadgen.wire.connection import Connection, Pool
from loadgen.wire.request import Query, Request


class HttpPool(Pool):
    def __init__(self, address: Address, job: Job, requests: list[Request]) -> None:
        super().__init__(address, job.access, "http/1.1")
        self.idle: list[HttpConnection] = []
        heads = [_head(address, job, request) for request in requests]
        # For each request: the whole message when it is small, else its head alone.
        self._messages = [h if r.span else h + r.body for h, r in zip(heads, requests, strict=True)]

    def open_one(self) -> Connection:
        self.idle.append(HttpConnection(self))
        return self.idle[-1]

    def send(self, query: Query) -> None:
        # The connection used last has the widest TCP window, and is the least likely to have been closed.
        connection = self.idle.pop() if self.idle else HttpConnection(self)
        connection.query = query
        request = query[0]
        if request.span:
            connection.write_body(self._messages[request.number], request, 0, len(request.body))
        else:
            connection.write(self._messages[request.number])


def _head(address: Address, job: Job, request: Request) -> bytes:
    target = job.targets[request.target]
    version = f"/versions/{quote(target.version, safe='')}" if target.version else ""
    # No Accept-Encoding: Triton would compress every answer, whatever its size.
    headers = {"host": address.authority, "content-type": "application/json"}
    if request.json_bytes is not None:
        headers["content-type"] = "application/octet-stream"
        headers["inference-header-content-length"] = str(request.json_bytes)
    headers |= {name.lower(): value for name, value in job.access.headers.items()}
    headers["content-length"] = str(len(request.body))
    lines = [f"POST {address.prefix}/v2/models/{quote(target.model, safe='')}{version}/infer HTTP/1.1"]
    lines += [f"{name.title()}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()


class HttpConnection(Connection):
    pool: HttpPool

    def __init__(self, pool: HttpPool) -> None:
        super().__init__(pool)
        self.query: Query | None = None
        self._code = 0  # the status of a complete answer
        self._reusable = self._used = False
        self._body: list[bytes] = []
        self.on_body = self._body.append  # httptools looks up the callbacks named on_*
        self._parser = httptools.HttpResponseParser(self)

    def on_message_complete(self) -> None:
        code = self._parser.get_status_code()
        if code >= 200:  # else an interim answer, such as 100 Continue
            # After a second answer to one request, nothing on this connection can be trusted.
            self._reusable = not self._code and self._parser.should_keep_alive()
            self._code = status.MALFORMED if self._code or code > 599 else code

    def received(self, data: memoryview) -> None:
        query = self.query
        if query is None:  # such as a proxy's 408 before it closes an idle connection
            self.close()
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._end(query, status.MALFORMED, str(error))
            return
        code = self._code
        if code:
            self.query, self._code, self._used = None, 0, True
            if self._reusable and not self.unsent:
                self.pool.idle.append(self)
            else:
                self.close()
            body = self._body
            if code == 200:
                code = status.OK if body else status.MALFORMED
            self.pool.sink.finish(query, code, body)
            body.clear()

    def lost(self, status: int, message: str) -> None:
        query = self.query
        if query is None:
            self.close()
        elif self._was_closed_while_idle():
            self.close()
            self.pool.sink.resend(query, self.pool)
        else:
            self._end(query, status, message)

    def in_flight(self) -> Iterable[Query]:
        return (self.query,) if self.query else ()

    def expire(self, sent_before_ns: int, status: int) -> None:
        if self.query and self.query[2] < sent_before_ns:
            self._end(self.query, status, "")

    def close(self) -> None:
        if self.query is None:
            with suppress(ValueError):
                self.pool.idle.remove(self)
        self.query = None
        super().close()

    def _end(self, query: Query, status: int, message: str) -> None:
        self.close()
        self.pool.sink.finish(query, status, [message.encode()])

    def _was_closed_while_idle(self) -> bool:
        """Whether the request crossed the server's goodbye, in which case TCP never acknowledged it."""
        if not self._used or self._body or self.query is None:
            return False
        try:
            answer = fcntl.ioctl(self.sock.fileno(), termios.TIOCOUTQ, bytes(4))
        except OSError:
            return False
        return bool(self.unsent) or answer != bytes(4)
