"""Word times agree with phone times."""

import pytest

from nnet3c.asr.recognizer import Recognizer
from tests import toy_model
from tests.decoder.test_search import decode_reference_features
from tests.lattice.helpers import PHONES, create_pruned_lattice, decode_lattice, join_paths

SETTINGS = {"beam": 30, "lattice_beam": 8, "lm_scale": 1}


@pytest.mark.parametrize("mbr", [True, False])
def test_each_word_spans_exactly_the_phones_of_its_pronunciation(mbr):
    phone_recognizer = Recognizer(toy_model.MODEL, phones=True, mbr=mbr, **SETTINGS)
    word_recognizer = Recognizer(toy_model.MODEL, mbr=mbr, **SETTINGS)
    for key in (f"unclear{index}" for index in range(4)):
        result = decode_reference_features(phone_recognizer, key)
        assert result.text == decode_reference_features(word_recognizer, key).text != ""
        for word, start, end, _ in result.words:
            phones = [phone for phone in result.phones if start <= phone.start < end]
            assert (phones[0].start, phones[-1].end) == (start, end)
            assert "".join(phone.phone[0] for phone in phones) == toy_model.LEXICON[word]


@pytest.mark.parametrize(("first_boundary", "other_boundary"), [(4, 3), (3, 4)])
def test_words_from_different_paths_keep_their_own_phones(first_boundary, other_boundary):
    def create_path(cost, first_word, second_word, boundary):
        """Word n has one phone, with the forward transition id 2n + 1 and the self-loop 2n + 2."""
        spans = [(first_word, boundary), (second_word, 7 - boundary)]
        return cost, [
            (2 * word + 2, 0) if frame else (2 * word + 1, word)
            for word, frame_count in spans
            for frame in range(frame_count)
        ]

    # The most probable words, 1 and 4, are on no common path.
    paths = [
        create_path(0.0, 1, 2, first_boundary),
        create_path(0.2, 3, 4, other_boundary),
        create_path(0.2, 5, 4, other_boundary),
    ]
    decoded = decode_lattice(create_pruned_lattice(join_paths(paths)), PHONES, needs_phones=True)
    expected_words = [(1, 0, first_boundary), (4, 4, 7)]
    assert [word[:3] for word in decoded.words.tolist()] == expected_words
    phones = [phone[:3] for phone in decoded.phones.tolist()]
    assert (phones[0], phones[-1]) == ((2, 0, first_boundary), (5, 4, 7))
