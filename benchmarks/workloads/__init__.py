"""One module for each workload. Some of them also run in environments that lack tevent."""
