"""One pass over a loader: prefetching, workers, the error policy, making batches and handing them over."""
