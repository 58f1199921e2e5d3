"""Identifies an audio format from its first bytes, strictly enough that raw PCM matches none.

FFmpeg's probe cannot do this: it accepts weak matches, and it reads seconds of a live input.
"""

import io
import re
from collections.abc import Callable

from nnet3c.formats.audio.byte_stream import ByteStream

HEADER_BYTES = 40

# Formats that decode without seeking, by the name of FFmpeg's demuxer.
_STREAMABLE_SIGNATURES = {
    "wav": rb"(RIFF|RF64|BW64)....WAVE",
    "flac": rb"fLaC[\0\x80]\0\0\x22",
    "ogg": rb"OggS\0\x02\0{8}....\0{4}....[^\0]",
    "au": rb"\.snd\0.{7}\0\0\0[\x01-\x1b]\0...\0\0\0[^\0]",
    "matroska": rb"\x1aE\xdf\xa3.{1,8}\x42[\x82\x85-\x87\xf2\xf3\xf7][\x40\x81-\x88]",
    "asf": rb"0&\xb2u\x8ef\xcf\x11",
    "flv": rb"FLV\x01.\0\0\0\x09",
    "amr": rb"#!AMR(-WB)?\n",
    "mpegts": rb"G\x40[\0\x11][\x10-\x1f]\0[\0\x42][\xb0\xf0]",
    "mpeg": rb"\0\0\x01\xba.{8,17}\0\0\x01[\xbb-\xef]",
    "mp3": rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]....\0{7,32}(Xing|Info|VBRI)\0",
    "nut": rb"nut/multimedia",
}
_SEEKING_SIGNATURES = {
    "id3": rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}",  # A tag, which any format may follow.
    "mp4": rb"\0\0..ftyp|....(moov\0\0\0.mvhd|wide....mdat)",
    "aiff": rb"FORM....(AIF[FC]|8SVX|16SV)",
    "other": rb"RIF[FX]....(WAVE|AVI |XWMA|QLCM)|riff\x2e\x91\xcf\x11|NIST_1A|caff\0\x01"
    rb"|dns\....\0|wvpk....[\x02-\x10]\x04|TTA1[\x01\x02]\0|MAC .[\x0e\x0f]|tBaK\x01|MPCKSH"
    rb"|ajkg[\x01-\x03]|\.RMF\0\0|\.ra\xfd\0|Creative Voice|\.SoX..\0\0|DSD \x1c\0|FRM8\0\0"
    rb"|\x06\x0e\x2b\x34\x02\x05\x01\x01",
}
SIGNATURES = {
    name: re.compile(pattern, re.DOTALL)
    for name, pattern in (_STREAMABLE_SIGNATURES | _SEEKING_SIGNATURES).items()
}
SEEKING_FORMATS = frozenset(_SEEKING_SIGNATURES)

# MPEG audio layers II and III, and AAC-LC in ADTS. Layer I's sync word is the PCM sample -1.
_FRAME_SYNC = re.compile(
    rb"(?=(?P<mp3>\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd][\x10-\xef])"
    rb"|(?P<aac>\xff[\xf0\xf1\xf8\xf9][\x40-\x73])"
    rb"|(?P<ac3>\x0b\x77...[\x30-\x47])|(?P<eac3>\x0b\x77...[\x80-\x87])|(?P<loas>\x56[\xe0-\xe7]))",
    re.DOTALL,
)
_FRAME_HEADER_BYTES = 6
_SYNC_SEARCH_BYTES = 1500
"""A capture of a broadcast starts inside a frame, and an MP3 frame has at most 1,441 bytes."""
_REQUIRED_FRAME_COUNT = 6
_MIN_FRAME_BYTES = 8
_MPEG1_LAYER3_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG1_LAYER2_KBPS = (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384)
_MPEG2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_AC3_KBPS = (*_MPEG1_LAYER3_KBPS[1:], 384, 448, 512, 576, 640)


def has_header(data: bytes | bytearray | memoryview) -> bool:
    """Returns whether `data` is the start of an audio file, and not raw samples."""
    return detect_format(ByteStream.from_file(io.BytesIO(data))) is not None


def match_signature(head: bytes) -> str | None:
    """Returns the format whose magic number starts `head`, if there is one."""
    return next((name for name, pattern in SIGNATURES.items() if pattern.match(head)), None)


def skip_id3_tags(stream: ByteStream) -> bool:
    """Consumes the ID3v2 tags that start `stream`. Returns whether there was one."""
    skipped_size = 0
    while SIGNATURES["id3"].match(header := stream.peek(10)):
        size = sum(byte << 7 * index for index, byte in enumerate(header[:5:-1]))
        skipped_size += sum(map(len, stream.read_chunks(10 + size)))
    return skipped_size > 0


def detect_format(stream: ByteStream) -> str | None:
    """Returns the format of `stream`, or None for raw samples. Consumes nothing."""
    if name := match_signature(stream.peek(HEADER_BYTES)):
        return name
    for sync in _FRAME_SYNC.finditer(stream.peek(_SYNC_SEARCH_BYTES)):
        if sync.lastgroup and _has_frame_sequence(stream, sync.start(), sync.lastgroup):
            return sync.lastgroup
    return None


def _has_frame_sequence(stream: ByteStream, start: int, name: str) -> bool:
    """Returns whether consecutive frames of the format `name` begin at the offset `start`."""
    offset = start
    sync_word = stream.peek(2, start)
    for frame_index in range(_REQUIRED_FRAME_COUNT):
        if not (header := stream.peek(_FRAME_HEADER_BYTES, offset)):
            return start == 0 and frame_index > 1 and bool(stream.peek(1, offset - 1))
        sync = _FRAME_SYNC.match(header)
        if not sync or sync.lastgroup != name or len(header) < _FRAME_HEADER_BYTES:
            return False
        if (size := _FRAME_SIZES[name](header)) < _MIN_FRAME_BYTES:
            return False
        if name != "loas" and not header.startswith(sync_word):
            return False
        # A periodic signal repeats any apparent header, but it does so inside the frame too.
        if header[:4] in stream.peek(size + 2, offset + 1):
            return False
        offset += size
    return True


def _get_mp3_frame_size(header: bytes) -> int:
    version, is_layer3 = header[1] >> 3 & 3, header[1] >> 1 & 3 == 1
    if (rate_index := header[2] >> 2 & 3) == 3:
        return 0
    rate = (44100, 48000, 32000)[rate_index] >> {3: 0, 2: 1, 0: 2}[version]
    kbps = _MPEG2_KBPS if version != 3 else _MPEG1_LAYER3_KBPS if is_layer3 else _MPEG1_LAYER2_KBPS
    sample_count = 576 if is_layer3 and version != 3 else 1152
    return sample_count * kbps[header[2] >> 4] * 125 // rate + (header[2] >> 1 & 1)


def _get_ac3_frame_size(header: bytes) -> int:
    rate_index, size_code = header[4] >> 6, header[4] & 63
    if rate_index == 3 or size_code >> 1 >= len(_AC3_KBPS):
        return 0
    word_count = _AC3_KBPS[size_code >> 1] * 96_000 // (48000, 44100, 32000)[rate_index]
    return 2 * (word_count + (size_code & 1 if rate_index == 1 else 0))


_FRAME_SIZES: dict[str, Callable[[bytes], int]] = {
    "mp3": _get_mp3_frame_size,
    "aac": lambda header: int.from_bytes(header[3:6]) >> 5 & 0x1FFF,
    "ac3": _get_ac3_frame_size,
    "eac3": lambda header: 2 * (int.from_bytes(header[2:4]) & 0x7FF) + 2,
    "loas": lambda header: (int.from_bytes(header[1:3]) & 0x1FFF) + 3,
}
