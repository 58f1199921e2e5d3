"""Lists of recordings: directories, Kaldi's WAV archives, and segments."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import av
import kaldi_native_io
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

import nnet3c
from nnet3c.compiler.streaming import StreamOptions
from nnet3c.corpus import audio as corpus_audio
from nnet3c.corpus import compute
from nnet3c.corpus.recordings import find_recordings
from nnet3c.formats.kaldi.wav_scp import Recording
from nnet3c.runtime.model import ExecutionOptions
from tests import toy_model
from tests.formats.audio.media import encode_audio, join_blocks, read_file
from tests.toy_model import MODEL


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_directory_expands_to_its_media_files(cli):
    os.makedirs("clips/nested.wav")
    for name, text in {"a.mp3": "two", "a.flac": "drei", "B.WAV": "wonder"}.items():
        soundfile.write(f"clips/{name}", toy_model.synthesize_pcm(text, noise=0.01), toy_model.RATE)
    for name in ("._a.mp3", "notes.txt"):
        Path("clips", name).write_text("not audio")
    assert cli("decode", MODEL, "clips")[:2] == (0, "B wonder\na.flac drei\na.mp3 two\n")
    assert cli("decode", MODEL, "clips", "--output-dir=out").status == 0
    assert sorted(os.listdir("out")) == ["B.txt", "a.flac.txt", "a.mp3.txt"]
    status, _, err = cli("decode", MODEL, "out")
    assert (status, "out: The directory has no file" in err) == (1, True)


@pytest.mark.parametrize(
    "expected",
    [
        {"/d/x/a.wav": "x-a", "/d/y/a.wav": "y-a", "/d/y/b c.wav": "b_c"},
        {"x/a.wav": "x-a.wav", "x/a.mp3": "a.mp3", "../y/a.wav": "y-a"},
        {"a b.wav": "a_b-2", "a_b.wav": "a_b-3", "a_b-1.wav": "a_b-1"},
    ],
)
def test_keys_are_distinct_and_readable(expected):
    recordings = find_recordings(list(expected), None, None, None)
    assert {recording.name: recording.key for recording in recordings} == expected


def test_a_script_file_may_point_into_a_wav_archive(cli):
    with kaldi_native_io.WaveWriter("ark,scp:all.ark,list.scp") as writer:
        for key, text in {"a": "two wonder", "b": "drei"}.items():
            samples = toy_model.synthesize_pcm(text)[None].astype(np.float32)
            writer.write(key, kaldi_native_io.WaveData(toy_model.RATE, samples))
    assert cli("decode", MODEL, "scp:list.scp")[:2] == (0, "a two wonder\nb drei\n")
    Path("segments").write_text("a1 a 0.65 -1\n")
    assert cli("decode", MODEL, "list.scp", "--segments=segments")[:2] == (0, "a1 wonder\n")
    assert "would destroy" in cli("compute", MODEL, "list.scp", "ark:all.ark").err
    Path("wav.scp").write_text("a all.ark:3\n")
    assert "No WAV header starts at byte 3" in cli("decode", MODEL, "wav.scp").err


@pytest.mark.parametrize(
    "line", ["bad a 1.0 1.0", "bad missing 0 1", "bad", "bad a 2 1", "bad a x y"]
)
def test_an_invalid_segment_is_reported_and_the_others_are_processed(line, cli):
    soundfile.write("a.wav", toy_model.synthesize_pcm("two wonder"), toy_model.RATE)
    Path("wav.scp").write_text("a a.wav\n")
    Path("segments").write_text(f"a1 a 0 0.65\n\n{line}\na2 a 0.65 -1\n")
    status, out, err = cli("decode", MODEL, "wav.scp", "--segments=segments")
    assert (status, out, "error: segments:3: " in err) == (1, "a1 two\na2 wonder\n", True)
    status, out, err = cli("decode", MODEL, "wav.scp", "--segments=segments", "--format=srt")
    assert (status, out.splitlines()[2::4]) == (1, ["two", "wonder"])
    status, _, err = cli("compute", MODEL, "wav.scp", "ark:out.ark", "--segments=segments")
    assert (status, "wrote 2 utterances" in err) == (1, True)


def read_segment(reader, name, start, end):
    with reader.open(Recording("key", "key", name, parent_key=name, start=start, end=end)) as audio:
        return join_blocks(audio)[1]


@pytest.mark.parametrize(
    ("container_format", "codec", "expected_open_count"),
    [("mp3", "libmp3lame", 2), ("adts", "aac", 2), ("flac", "flac", 0), ("wav", "pcm_s16le", 0)],
)
def test_segments_in_any_order_are_exact_and_decode_each_file_once(
    container_format, codec, expected_open_count, monkeypatch
):
    rng = np.random.default_rng(0)
    expected = {}
    for name in ("a", "b"):
        samples = rng.integers(-9000, 9000, 10 * toy_model.RATE, np.int16)
        Path(name).write_bytes(encode_audio(samples, toy_model.RATE, container_format, codec))
        expected[name] = read_file(Path(name))[1]
    opened_files = []
    open_container = av.open

    def record_open(file, *arguments, **options):
        opened_files.append(file)
        return open_container(file, *arguments, **options)

    def check_segment(name, index):
        actual = read_segment(reader, name, index / toy_model.RATE, index / toy_model.RATE + 3)
        assert_array_equal(actual, expected[name][index : index + 3 * toy_model.RATE])

    monkeypatch.setattr(av, "open", record_open)
    with closing(corpus_audio.AudioReader(False)) as reader, ThreadPoolExecutor(3) as pool:
        list(pool.map(check_segment, "ab" * 20, rng.integers(7 * toy_model.RATE, size=40).tolist()))
    assert len(opened_files) == expected_open_count


def test_the_number_of_open_recordings_is_bounded():
    process = pytest.importorskip("psutil").Process()
    initial_count = len(process.open_files())
    with closing(corpus_audio.AudioReader(False)) as reader:
        for index in range(3 * corpus_audio.MAX_IDLE_FILE_COUNT):
            soundfile.write(f"{index}.wav", np.zeros(800), 8000)
            assert len(read_segment(reader, f"{index}.wav", 0, 0.05)) == 400
        assert len(process.open_files()) <= initial_count + corpus_audio.MAX_IDLE_FILE_COUNT + 1
    assert len(process.open_files()) <= initial_count


def test_a_job_does_not_hold_a_long_output_in_memory():
    Path("wide.config").write_text(
        "input-node name=input dim=2\n"
        "component name=wide type=AffineComponent input-dim=2 output-dim=2000\n"
        "component-node name=wide component=wide input=input\n"
        "output-node name=output input=wide\n"
    )
    runner = compute.BatchRunner(
        nnet3c.load("wide.config"), StreamOptions(), ExecutionOptions("numpy"), False
    )
    frames = np.random.default_rng(0).normal(size=(12_000, 2)).astype(np.float32)
    expected = runner.model.run(frames)
    tracemalloc.start()
    (output,) = runner([("key", nnet3c.Utterance(frames))], "spooled")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < expected.nbytes / 3
    assert_array_equal(np.concatenate([*output.blocks]), expected)
