"""Workarounds for Nerfstudio's viewer and for viser, its server. Neither has a setting for any of them."""

import asyncio
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from http import HTTPStatus
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn
from unittest import mock
from urllib.parse import urlsplit

import viser
from nerfstudio.configs.base_config import LocalWriterConfig, LoggingConfig, ViewerConfig
from nerfstudio.pipelines.base_pipeline import VanillaPipeline
from nerfstudio.utils import writer
from nerfstudio.utils.rich_utils import CONSOLE
from nerfstudio.viewer.viewer import Viewer
from nerfstudio.viewer.viewer_elements import ViewerControl
from viser._messages import ShareUrlRequest

from water_core.studio.trainer import LOOPBACK

_CLIENT_DIRECTORY = (Path(viser.__file__).parent / "client" / "build").resolve()
_CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"
"""Without it the page reports each visit to an analytics service."""
_init_host_viewer = Viewer.__init__


def _serve_same_origin(
    serve: Callable, is_local_only: bool, ready: threading.Event, *args: Any, process_request: Callable
) -> Any:
    async def handle_request(path: str, headers: Any) -> tuple[HTTPStatus, dict[str, str], bytes] | None:
        host, origin = headers.get("Host", ""), headers.get("Origin")
        if (
            (origin is not None and urlsplit(origin).netloc != host)
            or (is_local_only and urlsplit(f"//{host}").hostname not in (LOOPBACK, "localhost", "::1"))
            or not (_CLIENT_DIRECTORY / path.partition("?")[0].lstrip("/")).resolve().is_relative_to(_CLIENT_DIRECTORY)
        ):
            return HTTPStatus.FORBIDDEN, {}, b"Open the address that the viewer printed."
        while not ready.is_set():  # A page that is open while its share button is removed goes blank.
            await asyncio.sleep(0.05)
        page = await process_request(path, headers)
        return page and (page[0], page[1] | {"Content-Security-Policy": _CONTENT_SECURITY_POLICY}, page[2])

    return serve(*args, process_request=handle_request)


def _init_restricted_viewer(viewer: Viewer, config: ViewerConfig, log_filename: Path, **kwargs: Any) -> None:
    log_filename.parent.mkdir(parents=True, exist_ok=True)  # Nerfstudio creates no parent directories.
    is_local_only = config.websocket_host == LOOPBACK and not config.make_share_url
    ready = threading.Event()
    serve = partial(_serve_same_origin, resolve_name("websockets.server:serve"), is_local_only, ready)
    with mock.patch("websockets.server.serve", serve):
        _init_host_viewer(viewer, config, log_filename, **kwargs)
    # A tab that closes while its camera moves raises inside atomic(), which stays locked, so ns-train never exits.
    viewer.viser_server.atomic = nullcontext
    # One click on the share button would publish the survey.
    viewer.viser_server._websock_server.unregister_handler(ShareUrlRequest)
    theme = {"control_layout": "collapsible", "control_width": "large", "brand_color": (255, 211, 105)}
    viewer.viser_server.gui.configure_theme(dark_mode=True, show_logo=False, show_share_button=False, **theme)
    ready.set()
    warnings.filterwarnings("ignore", "Using a non-tuple sequence", module="nerfstudio")  # Raised for every frame.


def restrict_viewer_access() -> None:
    """Restrict every later viewer's page to its own server, and that server to requests from its own page.

    Binding to loopback is not enough: any site that is open in the user's browser may connect to it. The class itself
    is patched because Nerfstudio starts serving a second before it calls any hook.
    """
    Viewer.__init__ = _init_restricted_viewer


class ViewerHook(ViewerControl):
    """Adds a panel to any viewer of a model: Nerfstudio finds the hook among the model's attributes."""

    surface: Any = None  # Passed to the panel: a finished run's saved samples, which it otherwise computes.

    def __init__(self, panel_reference: str) -> None:
        """`panel_reference` is "module:class", as in an entry point. It is imported only when a viewer starts."""
        self._panel_reference = panel_reference
        restrict_viewer_access()

    def _setup(self, viewer: Viewer) -> None:
        self.panel = resolve_name(self._panel_reference)(viewer, self.surface)


def serve_viewer(pipeline: VanillaPipeline, run: Path, step: int, port: int | None, max_thumbnails: int) -> NoReturn:
    """Serve a finished run on loopback. ns-viewer would spend three seconds importing every other method."""
    config = ViewerConfig(websocket_host=LOOPBACK, websocket_port=port)
    config.max_num_display_images = min(max_thumbnails, config.max_num_display_images)
    with CONSOLE.capture():  # The log writer times the frames, and those times set the frame size.
        writer.setup_local_writer(LoggingConfig(local_writer=LocalWriterConfig(enable=False)), step + 1)
    log_path, datapath = run / config.relative_log_filename, pipeline.datamanager.get_datapath()
    viewer = Viewer(config, log_path, datapath=datapath, pipeline=pipeline, train_lock=threading.Lock())
    viewer.init_scene(pipeline.datamanager.train_dataset, "completed")
    viewer.update_scene(step=step)
    while True:
        time.sleep(60)


def hide_tab(viewer: Viewer, label: str) -> None:
    for child in list(viewer.viser_server.gui._container_handle_from_id["root"]._children.values()):
        if isinstance(child, viser.GuiTabGroupHandle):
            index = child._labels.index(label)
            del child._labels[index], child._icons_html[index], child._tabs[index]
            child._sync_with_client()


@contextmanager
def suspend_render_interrupts() -> Iterator[None]:
    """Nerfstudio cancels a frame by raising from a line tracer, which is slow and unsafe in imports and compilers."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)
