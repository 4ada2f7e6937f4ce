"""The `merge` family: softmax states that are combined by their log-sum-exps, proved by algebra."""
