"""The data pipeline. Sources are tokenized once into a cache; a sequence is a function of the seed and its index.

file_discovery -> readers -> chat_labels -> text_splitting -> encoding -> cache -> corpus -> packing -> shuffling
-> datasets
"""

from fivefold.data.corpus import IGNORE_INDEX, SequenceRows
from fivefold.data.datasets import FiniteSequenceDataset, SequenceDataset, open_train_dataset, open_validation_dataset
from fivefold.data.qa_windows import QuestionWindows, decode_spans, encode_span
from fivefold.data.tokenizer import Tokenizer, VocabularySpec, load_tokenizer, load_tokenizer_from_files

__all__ = [
    "IGNORE_INDEX",
    "FiniteSequenceDataset",
    "QuestionWindows",
    "SequenceDataset",
    "SequenceRows",
    "Tokenizer",
    "VocabularySpec",
    "decode_spans",
    "encode_span",
    "load_tokenizer",
    "load_tokenizer_from_files",
    "open_train_dataset",
    "open_validation_dataset",
]
