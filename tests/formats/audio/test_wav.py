"""A WAV file decodes to exactly its samples, whatever data size its header states."""

import struct

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

from tests.formats.audio.media import read_file, read_pipe

SAMPLES = np.random.default_rng(0).integers(-32768, 32768, 40_000, np.int16)
LIST_CHUNK = b"LIST\x11\0\0\0INFOINAM\5\0\0\0talk\0\0"
TRAILERS = {
    "none": b"",
    "list": LIST_CHUNK,
    "unpadded list": LIST_CHUNK[:-1],
    "several chunks": LIST_CHUNK + b"abcd\4\0\0\0wxyz" + b"id3 \0\0\2\0" + bytes(1 << 17),
    "id3v2": b"ID3\3\0\0\0\0\0\x20" + bytes(32),
}


def create_wav(data, stated_size, trailer=b"", width=2):
    format_chunk = struct.pack("<IHHIIHH", 16, 1, 1, 8000, 8000 * width, width, 8 * width)
    riff_size, data_size = (struct.pack("<I", n % 2**32) for n in (stated_size + 36, stated_size))
    return b"RIFF" + riff_size + b"WAVEfmt " + format_chunk + b"data" + data_size + data + trailer


def assert_samples(data, expected, tmp_path):
    (path := tmp_path / "clip.wav").write_bytes(data)
    for rate, actual in (read_file(path), read_pipe(data), read_pipe(data, read_size=61)):
        assert rate == 8000
        assert_array_equal(actual, expected)
    assert_array_equal(read_file(path, 4.5)[1], expected[36_000:])


@pytest.mark.parametrize("trailer", TRAILERS)
@pytest.mark.parametrize("size", [80_000, 0, 4096, 79_998, 0x7FFFF000, 0x80000000, 0xFFFFFFFF])
def test_samples_end_where_metadata_begins(size, trailer, tmp_path, caplog):
    assert_samples(create_wav(SAMPLES.tobytes(), size, TRAILERS[trailer]), SAMPLES, tmp_path)
    assert not caplog.text


@pytest.mark.parametrize("trailer", [b"abcd\4\0\0\0wxyz", b"TAG" + bytes(125), LIST_CHUNK[:15]])
@pytest.mark.parametrize("padding", [b"", b"\0"])
def test_any_metadata_may_follow_an_exact_odd_size(padding, trailer, tmp_path):
    data = SAMPLES.view(np.uint8)[:40_001]
    wav = create_wav(data.tobytes(), len(data), padding + trailer, width=1)
    assert_samples(wav, (data - 128.0) * 256, tmp_path)


def test_samples_that_resemble_a_chunk_are_samples(tmp_path):
    data = SAMPLES.tobytes() + LIST_CHUNK + SAMPLES.tobytes()
    assert_samples(create_wav(data, 0), np.frombuffer(data, "<i2"), tmp_path)


@pytest.mark.parametrize("subtype", ["ULAW", "FLOAT", "PCM_24", "IMA_ADPCM", "GSM610"])
def test_a_size_of_zero_is_repaired_in_any_encoding(subtype, tmp_path):
    soundfile.write(path := tmp_path / "original.wav", SAMPLES / 32768, 8000, subtype)
    head, _, tail = path.read_bytes().partition(b"data")
    expected = 32768 * soundfile.read(path, soundfile.info(path).frames, dtype="float32")[0]
    assert_samples(head + b"data" + bytes(4) + tail[4:], expected, tmp_path)
