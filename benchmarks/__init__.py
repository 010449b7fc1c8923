"""Benchmarks: `cases` defines the work, `bench_*` hands it to asv, `race` to PyTorch as well."""
