# The sampler pads to 1,004 samples, so each rank gets 251: five batches of 50, and one of 1.
steps_on_four_ranks = 6
