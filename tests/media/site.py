"""A web server on loopback."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(name := self.path[1:])
        page = self.server.pages.get(name)
        with contextlib.suppress(ConnectionError):
            if callable(page):
                page(self)
            elif isinstance(page, str):
                self.answer(b"", 302, Location=page)
            else:
                self.answer(page or b"", 200 if page else 404)

    def answer(self, data, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    """Each page is bytes to send, a URL to redirect to, or a function of the handler."""

    def __init__(self, **pages):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages, self.asked = pages, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def url(self, page, host="127.0.0.1"):
        return f"http://{host}:{self.server_port}/{page}"

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
