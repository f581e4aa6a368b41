"""Speed and error beside the real peers. Run `python -m benchmarks --help`."""
