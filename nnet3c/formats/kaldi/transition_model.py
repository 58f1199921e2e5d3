"""The transition model at the start of a .mdl file."""

import numpy as np

from nnet3c import limits
from nnet3c.formats.kaldi.reader import Reader
from nnet3c.formats.kaldi.writer import Writer
from nnet3c.network import HmmState, TransitionModel

type _Topology = tuple[list[tuple[HmmState, ...]], dict[int, int]]
"""The HMM states of each entry, and the entry index of each phone."""
NO_PDF = -1


def read_transition_model(reader: Reader) -> TransitionModel:
    reader.expect_token("<TransitionModel>")
    reader.expect_token("<Topology>")
    read_topology = _read_binary_topology if reader.is_binary else _read_text_topology
    entries, entry_of_phone = read_topology(reader)
    reader.expect_token("</Topology>")
    tag, column_count = ("Triples", 3) if reader.peek_token() == "<Triples>" else ("Tuples", 4)
    reader.expect_token(f"<{tag}>")
    tuples = reader.read_integers(column_count * reader.read_integer()).reshape(-1, column_count)
    reader.expect_token(f"</{tag}>")
    reader.expect_token("<LogProbs>")
    log_probs = reader.read_vector().copy()
    reader.expect_token("</LogProbs>")
    reader.expect_token("</TransitionModel>")
    return TransitionModel(tuple(entries), entry_of_phone, tuples[:, [0, 1, 2, -1]], log_probs)


def _read_binary_topology(reader: Reader) -> _Topology:
    phones = reader.read_integer_list()
    entry_indexes = reader.read_integer_list()
    invalid_phones = phones[(phones < 0) | (phones >= len(entry_indexes))]
    if len(invalid_phones):
        raise reader.create_error(
            f"The topology lists phone {invalid_phones[0]}, "
            f"but its phone-to-entry table has {len(entry_indexes)} elements."
        )
    entry_count = reader.read_integer()
    has_self_loop_pdfs = entry_count == -1  # Kaldi's marker for the extended format.
    if has_self_loop_pdfs:
        entry_count = reader.read_integer()

    def read_state() -> HmmState:
        forward_pdf_class = reader.read_integer()
        self_loop_pdf_class = reader.read_integer() if has_self_loop_pdfs else forward_pdf_class
        arcs = tuple(
            (reader.read_integer(), reader.read_float()) for _ in range(reader.read_integer())
        )
        return HmmState(forward_pdf_class, self_loop_pdf_class, arcs)

    entries = [
        tuple(read_state() for _ in range(reader.read_integer())) for _ in range(entry_count)
    ]
    return entries, dict(zip(phones.tolist(), entry_indexes[phones].tolist()))


def _read_text_topology(reader: Reader) -> _Topology:
    entries: list[tuple[HmmState, ...]] = []
    entry_of_phone: dict[int, int] = {}
    while reader.accept_token("<TopologyEntry>"):
        reader.expect_token("<ForPhones>")
        while not reader.accept_token("</ForPhones>"):
            phone = reader.read_integer()
            if not 0 < phone <= limits.MAX_DIM.maximum:
                cause = (
                    f"The topology lists phone {phone}; expected 1 to {limits.MAX_DIM.maximum:,}."
                )
                raise reader.create_error(cause)
            entry_of_phone[phone] = len(entries)
        states = []
        while reader.accept_token("<State>"):
            reader.read_integer()
            has_pdf = reader.accept_token("<PdfClass>") or reader.accept_token("<ForwardPdfClass>")
            forward_pdf_class = reader.read_integer() if has_pdf else NO_PDF
            self_loop_pdf_class = (
                reader.read_integer()
                if reader.accept_token("<SelfLoopPdfClass>")
                else forward_pdf_class
            )
            arcs = []
            while reader.accept_token("<Transition>"):
                arcs.append((reader.read_integer(), reader.read_float()))
            reader.expect_token("</State>")
            states.append(HmmState(forward_pdf_class, self_loop_pdf_class, tuple(arcs)))
        reader.expect_token("</TopologyEntry>")
        entries.append(tuple(states))
    return entries, entry_of_phone


def write_transition_model(writer: Writer, model: TransitionModel) -> None:
    states = [state for entry in model.entries for state in entry]
    has_self_loop_pdfs = any(
        state.forward_pdf_class != state.self_loop_pdf_class for state in states
    )
    phones = np.array(sorted(model.phone_to_entry), np.int64)
    entry_indexes = np.full(phones.max(initial=0) + 1, -1)
    entry_indexes[phones] = [model.phone_to_entry[phone] for phone in phones.tolist()]
    writer.write_token("<TransitionModel>")
    writer.write_token("<Topology>")
    writer.write_integer_list(phones)
    writer.write_integer_list(entry_indexes)
    if has_self_loop_pdfs:
        writer.write_integer(-1)
    writer.write_integer(len(model.entries))
    for entry in model.entries:
        writer.write_integer(len(entry))
        for state in entry:
            writer.write_integer(state.forward_pdf_class)
            if has_self_loop_pdfs:
                writer.write_integer(state.self_loop_pdf_class)
            writer.write_integer(len(state.arcs))
            for target, probability in state.arcs:
                writer.write_integer(target)
                writer.write_float(probability)
    writer.write_token("</Topology>")
    tag, column_count = ("Tuples", 4) if has_self_loop_pdfs else ("Triples", 3)
    writer.write_token(f"<{tag}>")
    writer.write_integer(len(model.tuples))
    for value in model.tuples[:, :column_count].ravel().tolist():
        writer.write_integer(value)
    writer.write_token(f"</{tag}>")
    writer.write_token("<LogProbs>")
    writer.write_array(model.log_probs)
    writer.write_token("</LogProbs>")
    writer.write_token("</TransitionModel>")
