"""The problems, written once for every benchmark and test."""
