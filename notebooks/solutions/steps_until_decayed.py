steps_until_decayed = 1200 // (2 * 4)  # Each call moves the scheduler once for every rank.
