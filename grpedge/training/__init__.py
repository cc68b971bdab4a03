"""Training: from labelled pictures to a model file. `job.prepare` is the way in, and `fit.fit` the loop under it."""
