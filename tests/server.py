import os
import socket
import subprocess
import sys
import time

import psutil

from perf import paths


class Server:
    """By default `streamlit run app.py`, on a free loopback port."""

    def __init__(
        self, command=(sys.executable, "-m", "streamlit", "run", paths.APP), environment=(), **popen
    ):
        self.command, self.environment, self.popen = command, dict(environment), popen
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        option = "--port" if "serve" in self.command else "--server.port"
        # On a CPU, bitsandbytes would compile its operators anew in every job.
        environment = os.environ | {"STREAMLIT_SERVER_HEADLESS": "true", "TORCH_COMPILE_DISABLE": "1"}
        environment |= {name: str(value) for name, value in self.environment.items()}
        self.process = subprocess.Popen(
            [*self.command, f"{option}={self.port}"], env=environment, **self.popen
        )
        while not self.listening_on():
            assert self.process.poll() is None, "the server has exited"
            time.sleep(0.1)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def listening_on(self):
        connections = psutil.Process(self.process.pid).net_connections()
        return {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN}

    def has_loaded_torch(self):
        return any("libtorch" in region.path for region in psutil.Process(self.process.pid).memory_maps())
