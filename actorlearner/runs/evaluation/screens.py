"""Sends frames to an MP4 file, a GIF or a window. Each takes them one at a time, and keeps none."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO

from PIL import GifImagePlugin, Image, ImageOps

from actorlearner import processes
from actorlearner.config import imports
from actorlearner.errors import RunFailed, UsageError
from actorlearner.runs import files

# Takes a frame and the frames a second, and says whether it wants more. All frames have one size.
Screen = Callable[[Image.Image, float], bool]


@contextmanager
def video(path: Path) -> Iterator[Screen]:
    """Writes a video file, which appears only when it is whole."""
    if not (writer := {".mp4": _mp4, ".gif": gif}.get(path.suffix.lower())):
        raise UsageError(f"--video takes a name that ends in .mp4 or .gif, not {path}.")
    if path.is_dir():
        raise UsageError(f"--video: {path} is a folder.")
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(files.replacing(path.absolute()))
        except OSError as error:
            raise UsageError(f"--video: cannot write {path}: {error.strerror}.") from None
        yield stack.enter_context(writer(file))


@contextmanager
def gif(file: IO[bytes], largest: int | None = None) -> Iterator[Screen]:
    """Writes a GIF frame by frame. Pillow's own way to save an animation holds every frame in memory."""
    numbers = count()

    def add(frame: Image.Image, rate: float) -> bool:
        number = next(numbers)
        stride = math.ceil(rate / 50)  # browsers slow down a GIF that is any faster
        if number % stride == 0:
            if largest and max(frame.size) > largest:
                frame = ImageOps.contain(frame, (largest, largest))
            frame = frame.quantize(method=Image.Quantize.FASTOCTREE)
            start, end = (10 * round(100 * at / rate) for at in (number, number + stride))
            parts = [] if number else GifImagePlugin.getheader(frame.copy(), info={"loop": 0})[0]
            with _writing():
                file.writelines(parts + GifImagePlugin.getdata(frame, duration=end - start, include_color_table=True))
        return True

    yield add
    file.write(b";")


@contextmanager
def _mp4(file: IO[bytes]) -> Iterator[Screen]:
    imports.require_extra("video", "an .mp4 video", "imageio_ffmpeg")
    import imageio_ffmpeg as ffmpeg

    stream = None

    def add(frame: Image.Image, rate: float) -> bool:
        nonlocal stream
        even = ImageOps.expand(frame, (0, 0, frame.width % 2, frame.height % 2))  # H.264 takes no other size
        with _writing():
            if stream is None:
                settings = {"fps": rate, "macro_block_size": 1, "output_params": ["-f", "mp4"]}
                stream = stack.enter_context(closing(ffmpeg.write_frames(file.name, even.size, **settings)))
                next(stream)
            stream.send(even.tobytes())
        return True

    with ExitStack() as stack:
        yield add
    with _writing(), closing(ffmpeg.read_frames(file.name)) as written:
        next(written)  # the writer does not say if ffmpeg failed after the last frame


@contextmanager
def window(title: str) -> Iterator[Screen]:
    """Plays at the env's own rate, until it is closed. It has a process of its own, since envs quit pygame."""
    imports.require_extra("video", "--render", "pygame")
    process = processes.Process(_show, title, name="window")

    def is_open() -> bool:
        with suppress(EOFError, OSError):
            return bool(process.connection.recv_bytes())
        return False

    def show(frame: Image.Image, rate: float) -> bool:
        with suppress(OSError):
            process.connection.send((frame.tobytes(), frame.size, rate))
        return is_open()

    try:
        if not is_open():
            raise UsageError("--render needs a display, and there is none here. Use --video FILE, or set DISPLAY.")
        yield show
    finally:
        process.connection.close()
        processes.end([process], 2)


def _show(pipe: Connection, title: str) -> None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    import pygame

    with suppress(EOFError, OSError, pygame.error):
        pygame.display.init()
        if pygame.display.get_driver() in ("dummy", "offscreen") and "SDL_VIDEODRIVER" not in os.environ:
            return
        pygame.display.set_caption(title)
        clock = pygame.time.Clock()
        while not any(event.type == pygame.QUIT for event in pygame.event.get()):
            pipe.send_bytes(b"open")
            pixels, size, rate = pipe.recv()
            zoomed = [side * max(1, 640 // max(size)) for side in size]
            surface = pygame.display.get_surface() or pygame.display.set_mode(zoomed)
            surface.blit(pygame.transform.scale(pygame.image.frombuffer(pixels, size, "RGB"), zoomed), (0, 0))
            pygame.display.flip()
            clock.tick(rate)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailed(f"cannot write the video: {error.strerror or 'ffmpeg failed'}.") from None
