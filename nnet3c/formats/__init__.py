"""Readers and writers of file formats: Kaldi, OpenFst, NumPy, audio and transcripts."""
