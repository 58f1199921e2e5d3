"""Kaldi's models, configs, option files and tables."""
