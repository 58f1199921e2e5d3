"""The `nnet3c decode` command."""

import inspect
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import typer

import nnet3c
from nnet3c.asr.config import KEYWORD_OPTIONS, Option, validate_settings
from nnet3c.cli import options as shared
from nnet3c.cli.console import guard_resumable_run, print_message, show_partial_text, show_progress
from nnet3c.cli.options import create_option
from nnet3c.corpus.destinations import Destinations
from nnet3c.corpus.recordings import find_recordings
from nnet3c.corpus.statistics import RunStatistics
from nnet3c.corpus.utterances import FeatureTables
from nnet3c.corpus.workers import Workers
from nnet3c.errors import Error
from nnet3c.formats.kaldi.specifiers import get_archive_filename, read_input_bytes
from nnet3c.formats.kaldi.wav_scp import Recording, list_recording_paths
from nnet3c.formats.model_directory import ModelDirectory
from nnet3c.formats.text import parse_numbered_lines
from nnet3c.formats.transcripts import SUBTITLE_FORMATS, TranscriptFormat, infer_format


def _create_flag(name: str, decoder_option: Option) -> inspect.Parameter:
    """Returns Typer's parameter for a decoder option. None means that the flag is absent."""
    value_type: Any
    if decoder_option.value_type is dict:
        value_type, flag = list[str], create_option(decoder_option.help, metavar="NAME=VALUE")
    else:
        help_text = f"{decoder_option.help}  [default: {_format_default(decoder_option)}]"
        value_type, flag = decoder_option.value_type, create_option(help_text)
    annotation = Annotated[value_type | None, flag]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _format_default(decoder_option: Option) -> str:
    default = decoder_option.default
    if default is None:
        return "the model's own"
    text = str(default).lower() if isinstance(default, bool) else f"{default:g}"
    if decoder_option.vosk_default is not None:
        text = f"{decoder_option.vosk_default:g} for Vosk and {text} for Kaldi"
    return f"the model's own, or {text}" if decoder_option.file_key else text


def _add_decoder_flags[Command: Callable[..., None]](command: Command) -> Command:
    """Replaces `**decoder_flags` in the signature of `command` with the option table's flags.

    An option that `command` declares itself gets no generated flag.
    """
    signature = inspect.signature(command)
    *parameters, _ = signature.parameters.values()
    parameters += [
        _create_flag(name, decoder_option)
        for name, decoder_option in KEYWORD_OPTIONS.items()
        if name not in signature.parameters
    ]
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


@_add_decoder_flags
def decode(
    model: Annotated[
        str, typer.Argument(metavar="MODEL_DIR", help="A Vosk or Kaldi model directory.")
    ],
    audio: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="AUDIO",
            help="Audio files and directories, or one of: wav.scp; - for audio or raw 16-bit "
            "samples on standard input; features, as ark:FILE, scp:FILE or FILE.npy.",
        ),
    ] = None,
    output_format: Annotated[
        TranscriptFormat | None,
        create_option("By default, the suffix of --output, or text.", "--format", "-f"),
    ] = None,
    output: Annotated[
        str, create_option("The output file.", "--output", "-o", metavar="FILE")
    ] = "-",
    output_directory: Annotated[
        str | None, create_option("Write one file per input.", "--output-dir", metavar="DIR")
    ] = None,
    per_utterance: Annotated[
        bool, create_option("Write one line per utterance instead of per file.", "--per-utterance")
    ] = False,
    graph: Annotated[
        str | None, create_option("The graph's directory or file.", metavar="PATH")
    ] = None,
    wav_scp: Annotated[
        str | None, create_option("A wav.scp with any name.", metavar="FILE")
    ] = None,
    segments: Annotated[
        str | None, create_option("A Kaldi segments file for the wav.scp.", metavar="FILE")
    ] = None,
    sample_rate: Annotated[
        int | None, create_option("The rate of raw samples. By default, the model's.")
    ] = None,
    channel: Annotated[
        int | None, create_option("The channel index, from 0. By default, channels are mixed.")
    ] = None,
    phrase: Annotated[
        list[str] | None,
        create_option(
            "Recognise only this phrase; repeatable. [unk] is other speech.", metavar="TEXT"
        ),
    ] = None,
    phrases: Annotated[
        str | None, create_option("A file with one phrase per line.", metavar="FILE")
    ] = None,
    lattices: Annotated[
        str | None, create_option("Write the lattices as a Kaldi archive.", metavar="FILE")
    ] = None,
    word_table: Annotated[
        str | None, create_option("Write the lattices' words.txt.", metavar="FILE")
    ] = None,
    ivectors: Annotated[str | None, create_option("As in compute.", metavar="TABLE")] = None,
    utt2spk: Annotated[str | None, create_option("As in compute.", metavar="FILE")] = None,
    online_ivectors: Annotated[str | None, create_option("As in compute.", metavar="TABLE")] = None,
    online_ivector_period: Annotated[int, create_option("As in compute.")] = 0,
    backend: shared.Backend = "auto",
    precision: shared.Precision = "float32",
    threads: shared.Threads = 1,
    jobs: shared.Jobs = None,
    ray: shared.Ray = None,
    resume: shared.Resume = False,
    overwrite: shared.Overwrite = False,
    allow_commands: Annotated[
        bool, create_option("Run the commands in .scp files.", "--allow-commands")
    ] = False,
    **decoder_flags: Any,
) -> None:
    """Transcribes speech with a Vosk or Kaldi model directory."""
    output = get_archive_filename(output)
    lattices = lattices and get_archive_filename(lattices)
    output_format = output_format or infer_format(output)
    input_names = audio or []
    recordings = find_recordings(input_names, wav_scp, segments, channel)
    is_standard_input = input_names == ["-"]
    ivector_flags = (ivectors, online_ivectors, online_ivector_period, utt2spk)
    settings = _parse_decoder_flags(decoder_flags, output_format)
    _check_input_flags(
        is_standard_input,
        has_audio_and_ivectors=bool(recordings) and any(ivector_flags),
        has_sample_rate=sample_rate is not None,
        has_corpus_flags=bool(ray or resume),
    )
    if (
        recordings and output_format in SUBTITLE_FORMATS
    ):  # Kaldi sorts segments by speaker, not by time.
        recordings.sort(key=lambda recording: (recording.parent_key, recording.start))
    source = recordings or FeatureTables.from_specifiers(
        input_names[0], *ivector_flags, allow_commands
    )
    workers = Workers(jobs, ray, threads, needs_gpu=backend == "cuda")
    settings |= {
        "phrases": _read_phrases(phrase, phrases),
        "lattices": bool(lattices),
        "backend": backend,
        "precision": precision,
    }

    destinations = Destinations(
        output_format,
        output,
        output_directory,
        lattices,
        word_table,
        per_utterance or (is_standard_input and output_format == "text"),
        has_key_prefix=not recordings or len(recordings) > 1 or bool(recordings[0].location),
    )
    model_files = ModelDirectory.from_path(model).list_files(graph)
    input_files = [*_list_source_files(source), *filter(None, (segments, phrases))]
    destinations.check_outputs(recordings, [*input_files, *model_files])
    run_settings = (settings, ivector_flags, segments, channel)
    journal = destinations.create_journal(run_settings, model_files, resume, overwrite)

    with guard_resumable_run(journal) as signals:
        destinations.check_existing_files(recordings or [], journal)
        from nnet3c.corpus import decode_run  # noqa: PLC0415 - loads Numba

        load_recognizer = partial(nnet3c.Recognizer, model, graph, threads=threads, **settings)
        recognizer = load_recognizer(backend=workers.get_driver_backend(backend))
        with destinations.open(journal, recognizer) as writer:
            if recordings and is_standard_input:
                decode_run.decode_standard_input(
                    recognizer, recordings[0], sample_rate, writer, signals, show_partial_text
                )
                return
            start_time = time.perf_counter()
            run = decode_run.CorpusRun(
                recognizer, load_recognizer, workers, allow_commands, writer, signals, show_progress
            )
            statistics = run.decode_source(source)
    if decode_run.count_items(source) != 1:
        _print_summary(statistics, time.perf_counter() - start_time)
    if statistics.failure_count:
        raise typer.Exit(1)


def _parse_decoder_flags(
    flags: Mapping[str, Any], output_format: TranscriptFormat
) -> dict[str, Any]:
    """Returns the keywords for `Recognizer` that the generated `flags` set."""
    endpoint = dict(assignment.partition("=")[::2] for assignment in flags["endpoint"] or [])
    settings = validate_settings({**flags, "endpoint": endpoint}, as_flags=True)
    for name in ("alternatives", "phones"):
        if settings.get(name) and output_format != "jsonl":
            cause = f"--{name} requires --format jsonl, but the format is {output_format}."
            raise Error(cause, f"Change the format, or remove --{name}.")
    return settings


def _check_input_flags(
    is_standard_input: bool,
    *,
    has_audio_and_ivectors: bool,
    has_sample_rate: bool,
    has_corpus_flags: bool,
) -> None:
    """Raises if a flag does not apply to the type of the input."""
    if has_audio_and_ivectors:
        cause = "--ivectors, --online-ivectors and --utt2spk apply to features, not audio."
    elif has_sample_rate and not is_standard_input:
        cause = "--sample-rate applies only to raw samples on standard input."
    elif has_corpus_flags and is_standard_input:
        cause = "--ray and --resume apply to files, not standard input."
    else:
        return
    raise Error(cause, "Remove the flag, or change the input.")


def _read_phrases(phrases: list[str] | None, path: str | None) -> list[str] | None:
    """Returns `phrases`, followed by the lines of the file `path` if that is set."""
    if not path:
        return phrases
    return [
        *(phrases or []),
        *(line for _, line in parse_numbered_lines(read_input_bytes(path), path)),
    ]


def _list_source_files(source: list[Recording] | FeatureTables) -> list[str]:
    return list(list_recording_paths(source) if isinstance(source, list) else source.list_files())


def _print_summary(statistics: RunStatistics, elapsed_seconds: float) -> None:
    speed = f"{statistics.total_length:,.1f} s of audio in {elapsed_seconds:.2f} s"
    print_message(
        f"decoded {statistics.written_count:,} ({speed}); {statistics.failure_count:,} failed"
    )
