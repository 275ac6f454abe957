"""Turning a video into a GIF that is small enough for a README."""

from pathlib import Path

import av

MAX_WIDTH = 240
FRAME_RATE = 15
COLOURS = 64


def write_gif(video: Path, path: Path) -> None:
    with av.open(str(video)) as source, av.open(str(path), "w", format="gif") as target:
        film = source.streams.video[0]
        width = min(MAX_WIDTH, film.width)
        height = max(1, film.height * width // film.width)

        # A palette chosen for this film, since the encoder's fixed one bands badly.
        graph = av.filter.Graph()
        split, paint = graph.add("split"), graph.add("paletteuse", "dither=none")
        palette = graph.add("palettegen", f"max_colors={COLOURS}")
        drop_frames = graph.add("fps", f"{FRAME_RATE}:round=up")
        shrink = graph.add("scale", f"{width}:{height}")
        graph.link_nodes(graph.add_buffer(template=film), drop_frames, shrink, split)
        split.link_to(paint, output_idx=0, input_idx=0)
        split.link_to(palette, output_idx=1, input_idx=0)
        palette.link_to(paint, output_idx=0, input_idx=1)
        paint.link_to(graph.add("buffersink"))
        graph.configure()
        for frame in source.decode(film):
            graph.push(frame)
        graph.push(None)

        stream = target.add_stream("gif", rate=FRAME_RATE, width=width, height=height)
        stream.pix_fmt = "pal8"
        try:
            while True:
                target.mux(stream.encode(graph.vpull()))
        except av.error.EOFError:
            target.mux(stream.encode(None))
