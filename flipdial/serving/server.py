"""Serving the page: on loopback, or anywhere behind a password."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvicorn

from flipdial.errors import UserError
from flipdial.limits import UPLOAD_BYTES

PASSWORD = "FLIPDIAL_PASSWORD"
USUAL_PORT = 7860
# The browser is to load nothing from elsewhere, whatever Gradio's front end would like.
POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'self'"


def serve(folder: Path, pool: Path | None, host: str, port: int | None, announce: Callable[[str], None]) -> None:
    """Runs until it is interrupted."""
    password = os.environ.get(PASSWORD)
    with _listening(host, port, bool(password)) as listener, TemporaryDirectory(prefix="flipdial-") as uploads:
        # Gradio serves the files of this one folder. It reads these when it is imported.
        os.environ.update(GRADIO_TEMP_DIR=uploads, GRADIO_ALLOWED_PATHS="")
        from flipdial.api import Model
        from flipdial.serving.pool import Pool
        from flipdial.serving.service import Service

        service = Service(Model(folder), Pool.of_folder(pool) if pool else Pool.drawn())
        service.warm_up()
        address, port = listener.getsockname()[:2]
        address = f"[{address}]" if ":" in address else address
        app = _application(service, password, address)
        announce(f"http://{address}:{port}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)).run([listener])


def _listening(host: str, port: int | None, has_password: bool) -> socket.socket:
    try:
        family, *_, (address, *_) = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
        if not has_password and not ipaddress.ip_address(address).is_loopback:
            raise UserError(f"--host {host} lets other machines in, so it needs a password. Set {PASSWORD}.")
        return socket.create_server((address, USUAL_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return _listening(host, 0, has_password)
        raise UserError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


def _application(service: Any, password: str | None, address: str) -> Any:
    import gradio as gr
    from fastapi import FastAPI, Request, Response
    from fastapi.middleware.trustedhost import TrustedHostMiddleware

    from flipdial.serving.page import build_page

    app = FastAPI(openapi_url=None)
    if not password:  # or any web page could reach it, under a name of its own that it points at loopback
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", address])

    @app.middleware("http")
    async def bounded(request: Request, handle: Any) -> Any:
        # Gradio limits uploads, but would read a body of any other kind whole.
        size, endless = int(request.headers.get("content-length", 0)), "transfer-encoding" in request.headers
        if not request.url.path.endswith("/upload") and (size > UPLOAD_BYTES or endless):
            return Response(f"A request must state its length, of at most {UPLOAD_BYTES:,} bytes.", 413)
        response = await handle(request)
        response.headers.setdefault("Content-Security-Policy", POLICY)
        return response

    def admits(name: str, given: str) -> bool:
        return secrets.compare_digest(given.encode(), str(password).encode())

    return gr.mount_gradio_app(
        app,
        build_page(service),
        "/",
        auth=admits if password else None,
        auth_message="Any user name will do.",
        max_file_size=UPLOAD_BYTES,
        theme=gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
        css=Path(__file__).with_name("page.css").read_text("utf-8"),
        footer_links=["api"],
        show_error=False,
        ssr_mode=False,
        run_history=False,
        mcp_server=False,
        enable_monitoring=False,
    )
