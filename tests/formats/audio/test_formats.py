"""Every format decodes completely from a path, from bytes and from a pipe."""

import io
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

import nnet3c
from nnet3c.formats.audio import has_header, open_audio_stream
from tests import toy_model
from tests.formats.audio.media import Pipe, encode_audio, read_file, read_pipe

REFERENCE = "two wonder drei"
SAMPLES = toy_model.synthesize_pcm(REFERENCE, noise=0.01)
FORMATS = {
    "vbr.mp3": ("mp3", "libmp3lame", {}),
    "piped.mp3": ("mp3", "libmp3lame", {"piped": True}),
    "untagged.mp3": ("mp3", "libmp3lame", {"id3v2_version": "0", "write_xing": "0"}),
    "a.mp2": ("mp2", "mp2", {}),
    "a.m4a": ("ipod", "aac", {}),
    "a.aac": ("adts", "aac", {}),
    "a.latm": ("latm", "aac", {}),
    "a.ts": ("mpegts", "aac", {}),
    "a.ac3": ("ac3", "ac3", {}),
    "a.eac3": ("eac3", "eac3", {}),
    "a.opus": ("ogg", "libopus", {}),
    "a.oga": ("ogg", "flac", {}),
    "piped.webm": ("webm", "libopus", {"piped": True}),
    "piped.flac": ("flac", "flac", {"piped": True}),
    "piped.wav": ("wav", "pcm_s24le", {"piped": True}),
    "piped.au": ("au", "pcm_s16be", {"piped": True}),
    "mp3.wav": ("wav", "libmp3lame", {}),
    "a.wma": ("asf", "wmav2", {}),
    "a.wv": ("wv", "wavpack", {}),
    "video.mp4": ("mp4", "aac", {"video": True}),
    "video.mkv": ("matroska", "aac", {"video": True}),
}


@cache
def create_file(name):
    container_format, codec, options = FORMATS[name]
    rate = 44_100 if "ac3" in codec else toy_model.RATE
    return encode_audio(
        toy_model.synthesize_pcm(REFERENCE, rate=rate, noise=0.01),
        rate,
        container_format,
        codec,
        **options,
    )


def write_with_sndfile(samples, rate, file_format, subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=file_format)
    return file.getvalue()


@pytest.fixture(scope="module")
def recognizer():
    return nnet3c.Recognizer(toy_model.MODEL)


def transcribe_input_variants(recognizer, data, path):
    path.write_bytes(data)
    with open_audio_stream(Pipe(data), toy_model.RATE) as audio:
        transcripts = [recognizer.iterate_results(audio), *map(recognizer.transcribe, (path, data))]
        return [" ".join(result.text for result in results).split() for results in transcripts]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_decodes_to_the_reference_text(name, recognizer, tmp_path, caplog):
    actual = transcribe_input_variants(recognizer, create_file(name), tmp_path / name)
    assert actual == [REFERENCE.split()] * 3
    assert "cut short" not in caplog.text


@pytest.mark.parametrize("name", ["vbr.mp3", "piped.mp3", "a.aac", "a.opus", "piped.wav"])
def test_concatenated_files_decode_to_the_text_of_both(name, recognizer, tmp_path, caplog):
    actual = transcribe_input_variants(recognizer, 2 * create_file(name), tmp_path / name)
    assert actual == [2 * REFERENCE.split()] * 3
    assert "cut short" not in caplog.text


@pytest.mark.parametrize("file_format", ["MP3", "OGG", "WAV"])
def test_concatenated_files_may_differ_in_rate_and_channels(file_format, recognizer, tmp_path):
    stereo = np.column_stack([toy_model.synthesize_pcm("wonder two", rate=44_100, noise=0.01)] * 2)
    data = write_with_sndfile(SAMPLES, toy_model.RATE, file_format)
    data += write_with_sndfile(stereo, 44_100, file_format)
    actual = transcribe_input_variants(recognizer, data, tmp_path / "joined")
    assert actual == [f"{REFERENCE} wonder two".split()] * 3


@pytest.mark.parametrize("file_format", sorted({*soundfile.available_formats()} - {"RAW", "SD2"}))
def test_every_format_of_libsndfile_gives_the_samples_of_libsndfile(file_format, tmp_path):
    path, tested_count = tmp_path / "clip", 0
    for subtype in soundfile.available_subtypes(file_format):
        if subtype.startswith(("MPEG", "OPUS", "VORBIS")) and file_format not in ("MP3", "OGG"):
            continue
        try:
            soundfile.write(path, SAMPLES[:16000], 8000, subtype, format=file_format)
            expected = soundfile.read(path, soundfile.info(path).frames)[0]
        except soundfile.SoundFileError:  # It lists encodings that it cannot write.
            continue
        rate, actual = read_file(path)
        if subtype == "OPUS":  # FFmpeg decodes at Opus's own rate.
            assert len(actual) / rate == 2
        else:  # Two decoders of a lossy format differ by rounding.
            tolerance = 0.1 if file_format in ("MP3", "OGG") else 0
            assert np.abs(actual - 32768 * expected.astype("f4")).max() <= tolerance, subtype
        tested_count += 1
    assert tested_count


@pytest.mark.parametrize("file_format", ["NIST", "AIFF", "CAF", "W64", "RF64", "AU", "FLAC"])
def test_a_lossless_format_is_exact_from_a_pipe(file_format):
    rate, actual = read_pipe(write_with_sndfile(SAMPLES, toy_model.RATE, file_format))
    assert rate == toy_model.RATE
    assert_array_equal(actual, SAMPLES)


def test_a_segment_may_span_concatenated_flac_files(tmp_path):
    (path := tmp_path / "joined.flac").write_bytes(2 * write_with_sndfile(SAMPLES, 8000, "FLAC"))
    assert_array_equal(read_file(path, 1)[1], np.tile(SAMPLES, 2)[8000:])


@pytest.mark.parametrize("missing_size", [1, 100, 9000])
def test_a_truncated_flac_keeps_its_complete_frames(missing_size, tmp_path, caplog):
    data = write_with_sndfile(SAMPLES, toy_model.RATE, "FLAC")[:-missing_size]
    (path := tmp_path / "cut.flac").write_bytes(data)
    for _, actual in (read_file(path), read_pipe(data), read_file(path, 1 / toy_model.RATE / 4)):
        assert len(actual) >= len(SAMPLES) - missing_size - 4096
        assert_array_equal(actual, SAMPLES[: len(actual)])
    assert caplog.text.count("is cut short") == 3


@pytest.mark.parametrize("name", ["piped.wav", "piped.mp3", "a.aac", "piped.webm", "a.opus"])
def test_a_pipe_is_decoded_before_it_ends(name):
    container_format, codec, options = FORMATS[name]
    data = encode_audio(np.tile(SAMPLES, 8), toy_model.RATE, container_format, codec, **options)
    with open_audio_stream(pipe := Pipe(data), toy_model.RATE) as audio:
        next(audio.blocks)
        assert pipe.file.tell() < len(data) / 8


def test_an_interrupt_in_a_read_is_not_treated_as_end_of_file():
    class InterruptedPipe(Pipe):
        def read(self, size):
            if self.file.tell() > 6000:
                raise KeyboardInterrupt
            return super().read(size)

    pipe = InterruptedPipe(create_file("a.aac"))
    with pytest.raises(KeyboardInterrupt), open_audio_stream(pipe, toy_model.RATE) as audio:
        list(audio.blocks)


def test_an_mp3_that_starts_inside_a_frame_is_not_raw():
    rate, samples = read_pipe(create_file("untagged.mp3")[50:])
    assert (rate, len(samples) > 0.9 * len(SAMPLES)) == (toy_model.RATE, True)


@pytest.mark.parametrize("amplitude", [0, 1, 3, 10, 300, 3000, 30000])
def test_raw_samples_are_never_detected_as_a_format(amplitude):
    rng = np.random.default_rng(amplitude)
    headers = [create_file(name)[:4] for name in FORMATS] + [b"\xff\xff\xff\xff", b"GGGG"]
    headers = [header for header in headers if header != b"ID3\4"]  # With zeros, a valid tag.
    for header in headers * 8:
        noise = rng.integers(-amplitude, amplitude + 1, 8000, np.int16).tobytes()
        assert not has_header(header + noise)
        assert not has_header((header + noise[: 2 * rng.integers(20)]) * 2000)
    rate, actual = read_pipe(noise + b"\x01")
    assert rate == 1234
    assert_array_equal(actual, np.frombuffer(noise, "<i2"))


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{}\n#EXT-X-ENDLIST\n"),
        ("list.ffconcat", "ffconcat version 1.0\nfile {}\n"),
        ("list.wav", "ffconcat version 1.0\nfile {}\n"),
    ],
)
def test_a_playlist_opens_no_other_file_and_no_connection(name, template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (segment_path := tmp_path / "other.ts").write_bytes(create_file("a.ts"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        for target in (segment_path.name, segment_path, segment_path.as_uri(), url):
            (path := tmp_path / name).write_text(template.format(target))
            with pytest.raises(nnet3c.Error, match="not a playlist"):
                read_file(path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_file_name_is_not_a_protocol(tmp_path):
    (path := tmp_path / "concat:a|b%d.aac").write_bytes(create_file("a.aac"))
    assert_array_equal(read_file(path)[1], read_pipe(create_file("a.aac"))[1])


@pytest.mark.parametrize("name", FORMATS)
def test_a_corrupt_file_gives_samples_or_an_error(name, tmp_path):
    rng, original = np.random.default_rng(0), create_file(name)[:6000]
    for _ in range(12):
        data = bytearray(original[: rng.integers(1, 2 * len(original))])
        for index in rng.integers(min(len(data), rng.choice([60, 600, 6000])), size=3):
            data[index] = rng.integers(256)
        (path := tmp_path / name).write_bytes(data)
        with suppress(nnet3c.Error):
            assert read_file(path)[0] >= 1000
        with suppress(nnet3c.Error):
            assert read_pipe(bytes(data))[0] >= 1000


def test_a_wav_file_loads_no_decoding_library(tmp_path):
    soundfile.write(path := tmp_path / "clip.wav", SAMPLES, toy_model.RATE)
    code = (
        "import sys, pathlib; from nnet3c.formats.audio import open_audio\n"
        "with open_audio(pathlib.Path(sys.argv[1])) as audio: list(audio.blocks)\n"
        "print(sorted({'av', 'soundfile'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "[]\n"


@pytest.mark.parametrize("name", ["page.mp3", "page.MP3"])
def test_text_with_the_suffix_mp3_prints_no_library_messages(name, tmp_path, capfd):
    (path := tmp_path / name).write_text("<html>404 Not Found</html>\n")
    with pytest.raises(nnet3c.Error, match="not audio"):
        read_file(path)
    assert capfd.readouterr().err == ""
