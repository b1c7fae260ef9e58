"""The published benchmarks: their files, formats and splits."""
