"""Creates media files in memory with PyAV, so that the tests need no ffmpeg program."""

import io

import av
import numpy as np

from nnet3c.formats.audio import open_audio, open_audio_stream


class Pipe:
    """Returns `data` in short reads, and cannot seek."""

    def __init__(self, data, read_size=777):
        self.file, self._read_size = io.BytesIO(data), read_size

    def read(self, size):
        return self.file.read(min(size, self._read_size))


class UnseekableOutput(io.BytesIO):
    def seekable(self):
        return False


def encode_audio(samples, rate, container_format, codec, *, piped=False, video=False, **options):
    """Returns the file of the int16 `samples`. A `piped` file's header cannot state its length."""
    file = UnseekableOutput() if piped else io.BytesIO()
    variable_rate = {"flags": "+qscale", "global_quality": "472"} if codec == "libmp3lame" else {}
    with av.open(file, "w", container_format, container_options=options) as container:
        if video:
            video_stream = container.add_stream("mpeg4", 25, width=16, height=16)
        stream = container.add_stream(codec, rate, variable_rate, layout="mono", bit_rate=64_000)
        if video:
            video_frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            container.mux([*video_stream.encode(video_frame), *video_stream.encode(None)])
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def read_file(path, *span):
    with open_audio(path, *span) as audio:
        return join_blocks(audio)


def read_pipe(data, read_size=777):
    with open_audio_stream(Pipe(data, read_size), 1234) as audio:
        return join_blocks(audio)


def join_blocks(audio):
    """Returns the rate, and the interleaved samples on the 16-bit scale."""
    return audio.rate, 32768 * np.concatenate([[], *(block.ravel() for block in audio.blocks)])
