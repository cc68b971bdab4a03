"""From a placed step to its launches: each module packs the weights and fills in the arguments of its kernels."""
