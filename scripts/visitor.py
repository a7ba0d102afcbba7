"""A dashboard visitor without a browser: it speaks Streamlit's protocol, and so waits only for the server."""

import socket
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

from perf.ui.kit.access import claim

PATIENCE_SECONDS = 180


@dataclass(frozen=True)
class Drawn:
    elements: list[Any]
    seconds: float
    seconds_to_charts: float  # until the last one was sent

    def of_kind(self, kind: str) -> list[Any]:
        return [getattr(element, kind) for element in self.elements if element.WhichOneof("type") == kind]

    def text(self) -> str:
        worded = [
            part.body
            for kind in ("heading", "html", "markdown", "text", "alert")
            for part in self.of_kind(kind)
        ]
        return "\n".join(worded + [part.code_text for part in self.of_kind("code")])


class Visitor:
    def __init__(self, server_url: str) -> None:
        self._url, parts = server_url, urlsplit(server_url)
        connection = socket.create_connection((parts.hostname, parts.port or 80))
        # The server trusts no program but a browser and sshd, unless its user claims the connection.
        (claimed := claim(connection.getsockname()[1])).touch()
        try:
            address = f"ws://{parts.netloc}/_stcore/stream"
            self._socket = connect(address, sock=connection, max_size=None, ping_interval=None).__enter__()
        finally:
            claimed.unlink()

    def open(self, link: str) -> Drawn:
        """Raises if the page shows a traceback."""
        parts, request = urlsplit(link), BackMsg()
        request.rerun_script.page_name, request.rerun_script.query_string = parts.path.strip("/"), parts.query
        request.rerun_script.context_info.url = self._url + parts.path
        elements, started, to_charts = [], time.perf_counter(), 0.0
        self._socket.send(request.SerializeToString())
        while True:
            message = ForwardMsg.FromString(self._socket.recv(PATIENCE_SECONDS, decode=False))
            if message.delta.HasField("new_element"):
                elements.append(message.delta.new_element)
                if elements[-1].HasField("vega_lite_chart"):
                    to_charts = time.perf_counter() - started
            if message.WhichOneof("type") == "script_finished":
                break
        drawn = Drawn(elements, time.perf_counter() - started, to_charts)
        for failure in drawn.of_kind("exception"):
            raise RuntimeError("\n".join([link, *failure.stack_trace, f"{failure.type}: {failure.message}"]))
        return drawn

    def close(self) -> None:
        self._socket.close()
