steps_in_an_epoch = 16  # 15 batches of 64, and a last batch of 40.
