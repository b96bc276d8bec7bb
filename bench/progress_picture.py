"""Trains CartPole in a pseudo-terminal, and draws the screen in mid-run as the README's picture. Needs pyte."""

import os
import pty
import re
import subprocess
import tempfile
from pathlib import Path

import pyte
from matplotlib import font_manager
from measure import ACTORLEARNER, HERE
from PIL import Image, ImageDraw, ImageFont

COMMAND = "train cartpole --steps 5M"
COLUMNS, LINES = 120, 12
WIDTH, HEIGHT, MARGIN = 12, 28, 20  # in pixels; the first two are a character's


def screen_in_mid_run() -> pyte.Screen:
    stream = pyte.ByteStream(screen := pyte.Screen(COLUMNS, LINES))
    stream.feed(f"$ actorlearner {COMMAND}\r\n".encode())
    ours, theirs = pty.openpty()
    environment = os.environ | {"COLUMNS": str(COLUMNS), "TERM": "xterm-256color", "COLORTERM": "truecolor"}
    command = [*ACTORLEARNER, *COMMAND.split()]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=folder, env=environment) as process,
    ):
        os.close(theirs)
        while not re.search(r"[2-4][.\d]*M/5M steps.*bottleneck: \w+ \(", " ".join(screen.display)):
            stream.feed(os.read(ours, 2**16))
        process.terminate()
    return screen


def draw(screen: pyte.Screen, path: Path) -> None:
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans Mono"), 20)
    lines = sum(bool(line.strip()) for line in screen.display)
    image = Image.new("RGB", (COLUMNS * WIDTH + 2 * MARGIN, lines * HEIGHT + 2 * MARGIN), "#161b22")
    pen = ImageDraw.Draw(image)
    for line in range(lines):
        for column, cell in screen.buffer[line].items():
            colour = f"#{cell.fg}" if re.fullmatch("[0-9a-f]{6}", cell.fg) else "#d5dae0"
            pen.text((MARGIN + column * WIDTH, MARGIN + line * HEIGHT), cell.data, colour, font)
    image.save(path, optimize=True)


if __name__ == "__main__":
    draw(screen_in_mid_run(), HERE.parent / "docs/progress.png")
