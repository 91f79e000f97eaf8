"""Benchmarks and the validity study. Run each as `python -m benchmarks.NAME`."""
