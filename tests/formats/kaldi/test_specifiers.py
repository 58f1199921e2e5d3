import pytest

import nnet3c
from nnet3c.formats.kaldi.specifiers import (
    get_archive_filename,
    is_table_specifier,
    parse_table_specifier,
)


@pytest.mark.parametrize(
    ("specifier", "flags", "filename"),
    [
        ("ark:feats", {"ark"}, "feats"),
        ("t, ark: a:b ", {"ark", "t"}, "a:b"),
        ("scp,s,cs:gunzip -c a.gz |", {"scp", "s", "cs"}, "gunzip -c a.gz |"),
        ("ark,scp:a,b", {"ark", "scp"}, "a,b"),
        ("C:/feats.NPY", {"npy"}, "C:/feats.NPY"),
    ],
)
def test_a_specifier_splits_into_flags_and_filename(specifier, flags, filename):
    assert is_table_specifier(specifier)
    assert parse_table_specifier(specifier) == (flags, filename)


@pytest.mark.parametrize("specifier", ["ark:", "ark,x:a.ark", "ark,T:a.ark", "ark", "park:a.wav"])
def test_an_invalid_specifier_is_rejected(specifier):
    with pytest.raises(nnet3c.Error, match="not a valid table specifier"):
        parse_table_specifier(specifier)


@pytest.mark.parametrize("specifier", ["out.txt", "ark:out.txt", "ark,t:out.txt"])
def test_an_archive_prefix_is_optional(specifier):
    assert get_archive_filename(specifier) == "out.txt"


@pytest.mark.parametrize("specifier", ["ark:", "scp:a", "ark,scp:a,b"])
def test_an_archive_filename_requires_exactly_one_archive(specifier):
    with pytest.raises(nnet3c.Error, match="one text archive"):
        get_archive_filename(specifier)
