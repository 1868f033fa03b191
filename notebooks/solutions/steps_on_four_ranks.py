steps_on_four_ranks = 6  # Padded to 1,004: 251 each, which is 5 × 50 + 1.
