"""The `merge` family: partial softmax results, combined by their log-sum-exps."""
