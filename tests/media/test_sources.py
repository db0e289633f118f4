import base64
import os
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
from media.made import LIMITS, clip, encoded, image_pixels, moving, picture, pixels_of, refusal, video_pixels

from onepass.errors import RequestError
from onepass.media import containers, open_image, sources

PHOTO = encoded(picture())
SEGMENT = clip(moving(10), "mpegts")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response({"/moved": 302, "/gone?signature=secret": 404}.get(self.path, 200))
        self.send_header("location", "/photo")
        self.end_headers()
        with suppress(OSError):  # the client hangs up on what it refuses
            while self.path == "/drip":
                self.wfile.write(b".")
                time.sleep(0.02)
            self.wfile.write(SEGMENT if self.path.endswith(".ts") else PHOTO)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_every_source_gives_the_same_key_and_pixels(tmp_path, server):
    path = tmp_path / "photo.txt"
    path.write_bytes(PHOTO)
    data_url = "data:image/png;base64," + base64.encodebytes(PHOTO).decode()
    media = [PHOTO, bytearray(PHOTO), path, str(path), data_url, f"{server.url}/photo", f"{server.url}/moved"]
    visuals = [open_image(medium, "image", LIMITS).visual for medium in media]
    assert len({visual.key for visual in visuals}) == 1
    assert all(np.array_equal(pixels_of(visual)[0], picture()) for visual in visuals)


@pytest.mark.parametrize("read", [image_pixels, video_pixels])
def test_bytes_are_never_a_path_or_url(tmp_path, server, read):
    (tmp_path / "photo.png").write_bytes(PHOTO)
    for address in (tmp_path / "photo.png", f"{server.url}/photo"):
        assert refusal(read, str(address).encode()).reason.endswith("_format")
    assert not server.paths


def test_download_faults(server, monkeypatch):
    gone = str(refusal(image_pixels, f"{server.url}/gone?signature=secret"))
    assert "404" in gone
    assert "secret" not in gone
    assert refusal(image_pixels, f"{server.url}/drip", image_bytes=3).reason == "image_too_large"
    monkeypatch.setattr(sources, "DOWNLOAD_SECONDS", 0.2)
    assert "timed out" in str(refusal(image_pixels, f"{server.url}/drip"))


@pytest.mark.parametrize("url", ["data:image/png;base64,secret!", " DATA:,secret", "data:secret", "secret" * 99])
def test_inline_content_is_not_echoed(url):
    assert "secret" not in str(refusal(image_pixels, url))


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "missing.png", tmp_path / "pipe", tmp_path):
        assert str(path) in str(refusal(image_pixels, path))


def test_a_file_that_changes_is_not_decoded_under_its_old_key(tmp_path):
    path = tmp_path / "photo.png"
    path.write_bytes(PHOTO)
    visual = open_image(path, "image", LIMITS).visual
    path.write_bytes(encoded(picture(seed=1)))
    with pytest.raises(RequestError, match="changed"):
        pixels_of(visual)


@pytest.mark.parametrize("lifted", [None, "format_whitelist", "protocol_whitelist"])
def test_playlists_open_nothing_even_with_one_guard_lifted(tmp_path, monkeypatch, server, lifted):
    if lifted:
        monkeypatch.delitem(containers._CONFINED, lifted)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(SEGMENT)
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    scripts = {
        "local.m3u8": playlist.format("other.ts"),
        "remote.m3u8": playlist.format(f"{server.url}/other.ts"),
        "list.ffconcat": "ffconcat version 1.0\nfile other.ts\n",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(script)
        assert refusal(video_pixels, name).reason == "video_format"
    assert not server.paths
    for name in ("local.m3u8", "list.ffconcat"):  # FFmpeg left to itself does follow them
        with av.open(name) as container:
            assert next(container.decode(video=0)).width == 96
